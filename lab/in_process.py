"""A whole run in one process, over the in-memory transport."""

from collections.abc import Mapping
from pathlib import Path

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.party import Party, PartySettings
from securesplit.core.errors import InputError
from securesplit.core.features import Features
from securesplit.core.files import claimed
from securesplit.core.job import Job
from securesplit.lab.layout import party_folder, party_seed
from securesplit.server.conclusion import RESULT
from securesplit.server.coordinator import Coordinator
from securesplit.server.link import MemoryLink
from securesplit.server.lobby import Lobby
from securesplit.server.stopping import StopRequest


def connect(party: Party, lobby: Lobby) -> MemoryLink:
    """The handshake, without a wire."""
    link = MemoryLink(party.hello(), party.handle)
    link.goodbye = lobby.refusal(link.hello)
    if link.goodbye is None:
        party.handle(lobby.welcome)
    elif link.goodbye.outcome == "refused":
        raise InputError(f"{party.settings.name}: {link.goodbye.reason}")
    return link


def train_in_process(
    job: Job,
    run: Path,
    hooks: Mapping[str, Hook],
    features: Mapping[str, Features] = {},
    pause_epoch: int | None = None,
) -> None:
    """A party without a hook is honest, and one without features reads its file."""
    stop = StopRequest()
    with claimed(run), stop.on_signals():
        coordinator = Coordinator(job, run, job.train.seed, stop)
        coordinator.pause_epoch = pause_epoch
        if (run / RESULT).exists():
            return
        links = {}
        for name, source in job.parties.items():
            assert source.path and source.id
            settings = PartySettings(
                name=name,
                data=source.path,
                id_column=source.id,
                folder=party_folder(run, name),
                read=source.read,
                id_setting=f"parties.{name}.id",
                seed=party_seed(job, name),
                device=job.device,
                consent=Consent(allow_plain_ids=True),
                record=False,
            )
            party = Party(settings, hooks.get(name) or Hook(), features.get(name))
            links[party] = connect(party, coordinator.lobby)
            if not links[party].goodbye:
                coordinator.lobby.enter(links[party])
        coordinator.run()
    for party, link in links.items():
        if link.goodbye and link.goodbye.outcome == "excluded":
            party.excluded()
