"""The `exposure` command, and the estimate in a client's preview."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.cli.party.options import PartyFlags
from securesplit.core.errors import InputError
from securesplit.terminal import showing_logs

if TYPE_CHECKING:
    from securesplit.client.settings import PartySettings
    from securesplit.core.config.sides import PartyConfig
    from securesplit.proto.messages import Welcome


def exposure(
    folder: Annotated[Path, Argument(metavar="PARTY_DIR", help="The client's --out.")],
    data: Annotated[Path, Option(metavar="FILE", help="The table that it trained on or serves.")],
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file. A page goes beside it.")],
    reasons: Annotated[
        bool, Option("--reasons", help="Count the reasons that serving with --reasons would send.")
    ] = False,
    model: flags.Model = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out and its page.")] = False,
) -> None:
    """Measure how well the operator could recover each of a partner's columns."""
    flags.require_free_page(out, [data], overwrite)
    with showing_logs(verbose=False):
        from securesplit.client.vertical.exposure import audit, reported

        echo("\n".join(reported(audit(folder, data, reasons, given=flags.model_name(model)), out)))


def check_exposure_flags(given: PartyFlags, own: "PartyConfig") -> None:
    if given.mode != "vertical" and (own.max_exposure or given.exposure):
        raise InputError("--max-exposure and --exposure are for the vertical mode. Remove them.")
    if given.exposure:
        if given.serve or given.no_exposure:
            raise InputError("--exposure goes with neither --serve nor --no-exposure. Remove one.")
        flags.require_free_page(
            given.exposure, [*filter(None, (own.path, own.sqlite_file))], given.resume, "--exposure"
        )


def show_estimate(given: PartyFlags, settings: "PartySettings", welcome: "Welcome") -> None:
    if given.no_exposure or welcome.mode or (welcome.serving and not given.exposure):
        return
    from securesplit.client.vertical.exposure import ROUTINE_COLUMNS, estimate, in_passing, reported

    if given.exposure or settings.own.max_exposure:
        lines = reported(estimate(settings, welcome, None), given.exposure)
    else:
        lines = in_passing(lambda: estimate(settings, welcome, ROUTINE_COLUMNS), None)
    for line in lines:
        echo(line)
