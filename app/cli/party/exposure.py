"""The `exposure` command, and the audits that a client runs by itself."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.cli.party.options import PartyFlags
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.storage.run_folder import RunFolder
from securesplit.terminal import showing_logs

if TYPE_CHECKING:
    from securesplit.client.settings import PartySettings
    from securesplit.core.config.job import PartyConfig
    from securesplit.proto.messages import Welcome

log = logging.getLogger(__name__)


def exposure(
    folder: Annotated[Path, Argument(metavar="PARTY_DIR", help="The client's --out.")],
    data: Annotated[Path, Option(metavar="FILE", help="The table that it trained on or serves.")],
    out: Annotated[Path, Option(metavar="FILE", help="The JSON file. A page goes beside it.")],
    reasons: Annotated[
        bool, Option("--reasons", help="Count the reasons that serving with --reasons would send.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace --out and its page.")] = False,
) -> None:
    """Measure how well the operator could recover each of a partner's columns."""
    flags.require_free_page(out, [data], overwrite)
    with showing_logs(verbose=False):
        from securesplit.client.vertical.exposure import audit

        echo("\n".join(_reported(audit(folder, data, reasons), out)))


def _reported(findings: dict[str, Any], out: Path | None) -> list[str]:
    from securesplit.client.privacy.page import summary, write_findings

    return summary(findings) + (
        [f"Wrote {out} and {write_findings(out, findings)}."] if out else []
    )


def _in_passing(audit: Callable[[], dict[str, Any]], out: Path | None) -> list[str]:
    """What to say of an audit that is not the command's purpose, and so may not fail it."""
    from securesplit.client.vertical.exposure import NoColumns

    try:
        return _reported(audit(), out)
    except NoColumns:
        return []
    except Exception as error:
        why = str(error) if isinstance(error, SecureSplitError) else repr(error)
        log.warning("Exposure was not measured. %s", why)
        return []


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
    from securesplit.client.vertical.exposure import ROUTINE_COLUMNS, estimate

    if given.exposure or settings.own.max_exposure:
        lines = _reported(estimate(settings, welcome, None), given.exposure)
    else:
        lines = _in_passing(lambda: estimate(settings, welcome, ROUTINE_COLUMNS), None)
    for line in lines:
        echo(line)


def audit_after_training(given: PartyFlags, own: "PartyConfig") -> None:
    """After the run, so that nobody waits for it."""
    out = given.exposure or RunFolder(given.out).exposure
    if given.no_exposure or given.mode != "vertical" or (out.exists() and not given.exposure):
        return
    from securesplit.client.vertical.exposure import ROUTINE_COLUMNS, audit

    most = None if given.exposure else ROUTINE_COLUMNS
    for line in _in_passing(lambda: audit(given.out, own, own.reasons, most), out):
        log.info("%s", line)
