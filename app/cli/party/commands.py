"""The commands of those who dial a server."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Option, echo

from securesplit.cli import flags
from securesplit.cli.flags import LogFormat, explained
from securesplit.cli.party.exposure import check_exposure_flags, show_estimate
from securesplit.cli.party.options import (
    CONNECT_SECONDS,
    PINS,
    SEAL_KEY,
    PartyFlags,
    check_mode_flags,
    party_keys,
    with_party_flags,
)
from securesplit.core.reloading import ReloadRequest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.terminal import showing_logs

if TYPE_CHECKING:
    from securesplit.client.hook import Hook
    from securesplit.client.participant import Participant
    from securesplit.client.session import Session
    from securesplit.client.settings import PartySettings
    from securesplit.core.config.job import Mode


@with_party_flags
def client(**given: Any) -> None:
    """Hold features: join a server's run with one file, or serve predictions from it."""

    def honest(_: "Session") -> "Hook":
        from securesplit.client.hook import Hook

        return Hook()

    _take_part(PartyFlags(**given), honest)


@with_party_flags
def attacker(
    attack: Annotated[str, Option(metavar="NAME", help="The attack, such as villain.")],
    settings: flags.Settings = None,
    known_labels: Annotated[
        Path | None, Option(metavar="FILE", help="A table of the ids and labels that it knows.")
    ] = None,
    collude: Annotated[
        Path | None, Option(metavar="DIR", help="A folder that it shares with its colluders.")
    ] = None,
    **given: Any,
) -> None:
    """Join as a malicious client, to test your own server. --set takes the attack's options."""

    def malicious(session: "Session") -> "Hook":
        from securesplit.attacks import build_attack
        from securesplit.attacks.protocol.hostile import Hostile
        from securesplit.attacks.shared.collusion import CollusionChannel
        from securesplit.core.config.loader import parse_settings

        hook = build_attack(attack, parse_settings(settings or []), known_labels, given["mode"])
        hook.require_no_lab()
        hook.board = CollusionChannel(collude) if collude else None
        if isinstance(hook, Hostile):
            hook.attach(session)
        return hook

    given["no_exposure"] = not given["exposure"]
    _take_part(PartyFlags(**given), malicious)


def _take_part(given: PartyFlags, make_hook: Callable[["Session"], "Hook"]) -> None:
    (reload := ReloadRequest()).listen()
    with explained(given.log_format), showing_logs(True, given.log_format == LogFormat.json):
        if given.serve:
            flags.one_thread()
        from securesplit.client import main
        from securesplit.client.consent import Consent
        from securesplit.client.counts import Counts
        from securesplit.client.joining import sessions_for
        from securesplit.client.settings import PartySettings

        own = party_keys(given)
        check_exposure_flags(given, own)
        keys = (given.identity, given.insecure, given.connect_seconds)
        given.name, every = sessions_for(given.invite, given.server, given.name, *keys)
        session = every[0]
        settings = PartySettings(
            name=given.name,
            own=own,
            folder=given.out,
            id_setting=given.id_setting,
            serving=given.serve,
            seed=given.seed,
            device=given.device.value,
            consent=Consent(
                given.allow_plain_ids,
                given.max_width,
                given.max_ids,
                given.max_queries,
                Counts(RunFolder(given.out).counts(given.serve)),
            ),
            mode=cast("Mode", given.mode.value),
        )
        if given.preview:
            echo(settings.preview(welcome := main.preview(given.name, session)))
            show_estimate(given, settings, welcome)
            return
        check_mode_flags(given, own)
        hook = make_hook(session)
        if given.serve:
            sessions = [session.to(one.endpoint) for one in every]
            main.serve(settings, hook, sessions, reload, not given.no_data_check)
        else:
            main.train(given.out, lambda: _member(given, settings, hook), session, given.resume)
            if given.mode == "vertical" and not given.no_exposure:
                from securesplit.client.vertical.exposure import audit_after_training

                audit_after_training(settings, given.exposure)


def _member(given: PartyFlags, settings: "PartySettings", hook: "Hook") -> "Participant":
    if not (given.seal_key and given.pins):
        from securesplit.client.vertical.party import VerticalParty

        return VerticalParty(settings, hook)
    from securesplit.client.horizontal.party import HorizontalParty
    from securesplit.core.crypto.sealing import Keyring

    return HorizontalParty(settings, hook, Keyring.load(given.name, given.seal_key, given.pins))


def fed_server(
    job: flags.JobFile,
    server: Annotated[str, Option(metavar="HOST:PORT", help="The main server to dial.")],
    out: flags.Out,
    seal_key: Annotated[Path, SEAL_KEY],
    pins: Annotated[Path, PINS],
    identity: flags.IdentityFolder = None,
    insecure: flags.Insecure = False,
    resume: flags.Resume = False,
    settings: flags.Settings = None,
    connect_seconds: Annotated[float, CONNECT_SECONDS] = 600,
    seed: flags.Seed = None,
    log_format: flags.Logs = LogFormat.text,
) -> None:
    """Join the clients' halves of a splitfed model, which the main server may not see."""
    ReloadRequest().listen()
    with explained(log_format), showing_logs(True, log_format == LogFormat.json):
        from securesplit.client import main
        from securesplit.client.session import Session
        from securesplit.core.config.job import FED_SERVER
        from securesplit.core.config.loader import load_job, parse_settings
        from securesplit.core.crypto.sealing import Keyring
        from securesplit.fed.aggregation import FedServer
        from securesplit.proto.dialing import Endpoint, load_identity

        checked = load_job(job, parse_settings(settings or []))
        endpoint = Endpoint(server, load_identity(identity, insecure, "party", FED_SERVER))
        keyring = Keyring.load(FED_SERVER, seal_key, pins)
        session = Session(endpoint, connect_seconds)
        main.train(out, lambda: FedServer(checked, out, keyring, seed), session, resume)
