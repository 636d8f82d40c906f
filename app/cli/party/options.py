"""The flags of a partner's commands."""

import enum
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Context, Option

from securesplit.cli import flags
from securesplit.cli.flags import LogFormat
from securesplit.core import limits
from securesplit.core.errors import InputError

if TYPE_CHECKING:
    from securesplit.core.config.sides import PartyConfig


class DeviceName(enum.StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


ModeName = enum.StrEnum("ModeName", ["vertical", "splitfed", "u-shaped"])
SEAL_KEY = Option(metavar="FILE", help="This side's key from `securesplit certs seal`.")
PINS = Option(metavar="FILE", help="The others' public keys, one `NAME KEY` a line.")
CONNECT_SECONDS = Option(min=0, max=limits.SECONDS, help="How long to wait for the server.")


@dataclass
class PartyFlags:
    context: Context
    out: flags.Out
    data: Annotated[
        Path | None, Option(metavar="FILE", help="This party's table, or its folder of images.")
    ] = None
    database: Annotated[
        str | None, Option(metavar="URL", help="In place of --data: PostgreSQL or SQLite.")
    ] = None
    query: Annotated[str | None, Option(metavar="SQL", help="The SELECT that gives its table.")] = (
        None
    )
    query_seconds: Annotated[
        float | None, Option(help="How long the query may take.", show_default="600")
    ] = None
    password_env: Annotated[
        str | None, Option(metavar="NAME", help="The variable that holds the database's password.")
    ] = None
    password_file: Annotated[
        Path | None, Option(metavar="FILE", help="The file that holds it.")
    ] = None
    config: Annotated[
        Path | None,
        Option(metavar="FILE", help="The keys that a party has in a job, in YAML. Flags override."),
    ] = None
    invite: flags.Invite = None
    server: Annotated[
        str, Option(metavar="HOST:PORT", help="The server to dial; commas between replicas.")
    ] = ""
    name: Annotated[str, Option(help="This party's name in the job.")] = ""
    id_column: flags.IdColumn = "id"
    normalize: flags.Normalize = None
    no_id_shapes: Annotated[
        bool, Option("--no-id-shapes", help="Never tell the server what the ids look like.")
    ] = False
    mode: Annotated[ModeName, Option(help="The mode that it agrees to.")] = ModeName["vertical"]
    label: Annotated[
        str | None, Option(metavar="COL", help="Outside the vertical mode: its column of labels.")
    ] = None
    seal_key: Annotated[Path | None, SEAL_KEY] = None
    pins: Annotated[Path | None, PINS] = None
    identity: flags.IdentityFolder = None
    insecure: flags.Insecure = False
    resume: flags.Resume = False
    serve: flags.Serve = False
    live: Annotated[
        bool,
        Option("--live", help="When serving, query the database at each call."),
    ] = False
    read: flags.Read = None
    text: flags.Text = None
    images: flags.Images = None
    match_cache: Annotated[
        Path | None, Option(metavar="DIR", help="Keep the work of id matching here, for next time.")
    ] = None
    events: flags.Events = None
    windows: flags.Windows = None
    time_zone: flags.TimeZone = None
    model: flags.Model = None
    preview: Annotated[
        bool, Option("--preview", help="Show the server's job and stop, having sent no data.")
    ] = False
    allow_plain_ids: Annotated[
        bool, Option("--allow-plain-ids", help="Agree to show the server every id in the file.")
    ] = False
    reasons: Annotated[
        bool, Option("--reasons", help="Score models: name the columns behind each score.")
    ] = False
    no_data_check: Annotated[
        bool, Option("--no-data-check", help="Serve any file, however unlike the training data.")
    ] = False
    max_width: Annotated[int, Option(min=1, help="The widest embedding to send.")] = (
        limits.EMBEDDING_WIDTH
    )
    max_ids: Annotated[
        int | None, Option(min=0, help="The most people that the server may ever ask about.")
    ] = None
    max_queries: Annotated[
        int | None, Option(min=0, help="The most rows ever to answer for when serving.")
    ] = None
    max_exposure: Annotated[
        list[str] | None,
        Option(
            metavar="[COL=]CAP",
            help="How well the operator may recover every column, or one: 0 to 1. Repeatable.",
        ),
    ] = None
    exposure: Annotated[
        Path | None, Option(metavar="FILE", help="Where to write the audit, with a page beside it.")
    ] = None
    no_exposure: Annotated[
        bool, Option("--no-exposure", help="Skip the audit in a preview and after training.")
    ] = False
    connect_seconds: Annotated[float, CONNECT_SECONDS] = 600
    device: Annotated[DeviceName, Option(help="Where to compute.")] = DeviceName.auto
    seed: flags.Seed = None
    log_format: flags.Logs = LogFormat.text
    id_setting: Annotated[str, Option(hidden=True)] = "--id"


def with_party_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the flags of PartyFlags, which it receives as keywords."""
    *own, _ = inspect.signature(command).parameters.values()
    every = [*own, *inspect.signature(PartyFlags).parameters.values()]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in every]
    command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in keywords}
    return command


def party_keys(given: PartyFlags) -> "PartyConfig":
    from securesplit.client.privacy.cap import parse_caps
    from securesplit.core.config.loader import load_party
    from securesplit.core.config.read_options import ReadOptions

    read = ReadOptions.from_flags(given.read or []).model_dump(exclude_unset=True)
    source = given.context.get_parameter_source("id_column")
    keys = {
        "path": given.data,
        "database": given.database,
        "query": given.query,
        "query_seconds": given.query_seconds,
        "password_env": given.password_env,
        "password_file": given.password_file,
        "id": given.id_column if source and source.name != "DEFAULT" else None,
        "normalize": given.normalize,
        "id_shapes": False if given.no_id_shapes else None,
        "match_cache": given.match_cache,
        "label": given.label,
        "text": given.text,
        "images": given.images,
        "model": given.model,
        "reasons": given.reasons or None,
        "live": given.live or None,
        **flags.event_keys(given.events, given.windows, given.time_zone),
        "max_exposure": parse_caps(given.max_exposure or []) or None,
    }
    flagged = {key: value for key, value in keys.items() if value is not None}
    own = load_party(given.config, flagged | {f"read.{key}": one for key, one in read.items()})
    if not own.located:
        raise InputError("This party has no data. Give --data FILE, --database or --config.")
    return own


def check_mode_flags(given: PartyFlags, own: "PartyConfig") -> None:
    from securesplit.core.config.job import NO_SERVING

    if given.mode == "vertical":
        if own.label or given.seal_key or given.pins:
            raise InputError("--label, --seal-key and --pins are for the other modes. Set --mode.")
    elif own.events:
        raise InputError("--events is for the vertical mode. Give one row for each id.")
    elif own.model:
        raise InputError("An own model is for the vertical mode. Remove --model.")
    elif given.serve:
        raise InputError(NO_SERVING)
    elif own.normalize:
        raise InputError("No ids are matched in this mode. Remove --normalize.")
    elif not (given.seal_key and given.pins):
        raise InputError(
            "Weights travel sealed in this mode. Make a key with `securesplit certs seal`, and "
            "give --seal-key and --pins."
        )
