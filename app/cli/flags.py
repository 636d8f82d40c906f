"""What several commands share: their flags, and how they report an error."""

import contextlib
import enum
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from securesplit.core.errors import InputError, RunError, SecureSplitError
from securesplit.terminal import escape_unprintable, showing_logs

log = logging.getLogger(__name__)

_LAB_PACKAGES = ("securesplit.lab", "securesplit.attacks")


class LogFormat(enum.StrEnum):
    text = "text"
    json = "json"


JobFile = Annotated[Path, Argument(metavar="JOB", help="The job file.")]
Out = Annotated[Path, Option(metavar="DIR", help="The folder for all that this run stores.")]
ID_HELP = "The column that identifies a row, or several with commas between them."
IdColumn = Annotated[str, Option("--id", metavar="COL", help=ID_HELP)]
OptionalId = Annotated[str | None, Option("--id", metavar="COL", help=ID_HELP)]
Normalize = Annotated[
    str | None, Option(metavar="RULES", help="The job's rules for ids, such as trim,case,zeros.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Set a dotted key to a YAML value. Repeatable."),
]
Read = Annotated[
    list[str] | None,
    Option(metavar="KEY=VALUE", help="How to read the table, such as decimal=comma. Repeatable."),
]
Text = Annotated[
    list[str] | None, Option(metavar="COL", help="A column of free text to learn from. Repeatable.")
]
Images = Annotated[
    str | None, Option(metavar="COL", help="The column with the path of each row's image.")
]
Events = Annotated[
    str | None,
    Option(metavar="COL", help="The table has many rows an id, and this column has their times."),
]
Windows = Annotated[
    str | None,
    Option(metavar="DAYS,...", help="The windows for --events.", show_default="7,30,90,365"),
]
TimeZone = Annotated[
    str | None,
    Option(metavar="ZONE", help="The zone of --events that name none.", show_default="UTC"),
]
Resume = Annotated[
    bool, Option("--resume", help="Continue the run in --out, or begin it if there is none.")
]
Serve = Annotated[
    bool, Option("--serve", help="Answer predictions from the finished run in --out.")
]
IdentityFolder = Annotated[
    Path | None, Option(metavar="DIR", help="This side's folder with its key and certificate.")
]
Invite = Annotated[
    Path | None, Option(metavar="FILE", help="The operator's invitation, which names the server.")
]
Insecure = Annotated[bool, Option("--insecure", help="No TLS: no secrecy and no identity.")]
Seed = Annotated[
    int | None,
    Option(min=0, help="Fix this side's randomness. For experiments: it is meant to be secret."),
]
Model = Annotated[
    str | None,
    Option(metavar="MODULE:FUNCTION", help="What builds this side's own PyTorch model."),
]
Logs = Annotated[LogFormat, Option(help="The form of the log on standard error.")]


def event_keys(time: str | None, windows: str | None, zone: str | None) -> dict[str, object]:
    keys = {"time": time, "windows": windows and windows.split(","), "time_zone": zone}
    return {f"events.{key}": value for key, value in keys.items() if value is not None}


def model_name(given: str | None) -> str | None:
    from securesplit.core.config.model_names import from_flag

    return from_flag(given) if given else None


def require_free_page(out: Path, inputs: list[Path], overwrite: bool, flag: str = "--out") -> Path:
    """For a JSON file with a page beside it. Returns the page's path."""
    if out.is_dir() or (page := out.with_suffix(".html")) == out:
        raise InputError(f"{flag} is for a JSON file, such as findings.json, and not {out}.")
    for path in (out, page):
        if path.resolve() in [one.resolve() for one in inputs] or path.is_dir():
            raise InputError(f"{path} is an input or a folder. Choose another {flag}.")
        if path.exists() and not overwrite:
            fix = ", or add --overwrite" if flag == "--out" else ""
            raise InputError(f"{path} already exists. Choose another {flag}{fix}.")
    return page


@contextlib.contextmanager
def explained(log_format: LogFormat = LogFormat.text) -> Iterator[None]:
    """Turn an expected failure into its message and its exit code."""
    escape_unprintable()
    try:
        try:
            yield
        except KeyboardInterrupt as error:
            raise RunError("Stopped. A run that had begun continues with --resume.") from error
        except ModuleNotFoundError as error:
            if error.name not in _LAB_PACKAGES:
                raise
            raise InputError(
                "This installation has no attacks and no launcher. Use a full one, or the "
                "attacker image."
            ) from error
    except SecureSplitError as error:
        with showing_logs(verbose=False, as_json=log_format == LogFormat.json):
            log.error("%s", error)
        sys.exit(error.exit_code)


def one_thread() -> None:
    """A call is too small for several, whose waiting would double its processor time. It takes
    effect only before the libraries are imported, and what the user has set stands."""
    for library in ("OMP", "OPENBLAS", "MKL", "NUMBA"):
        os.environ.setdefault(f"{library}_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
