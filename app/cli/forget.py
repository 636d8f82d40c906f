"""The command that removes people from one side's files."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo

from securesplit.cli import flags
from securesplit.core.errors import InputError, RunError
from securesplit.terminal import plain, showing_logs


def forget(
    folder: Annotated[
        Path, Argument(metavar="DIR", help="The --out of a server, a client or `predict`.")
    ],
    named: Annotated[
        list[str] | None, Argument(metavar="[ID]...", help="The ids, as the data spells them.")
    ] = None,
    ids: Annotated[Path | None, Option(metavar="FILE", help="A table or list of ids.")] = None,
    id_column: flags.OptionalId = None,
    normalize: flags.Normalize = None,
) -> None:
    """Remove people's ids from this side's logs and stored rows, also while it serves."""
    with showing_logs(verbose=False):
        from securesplit import forgetting
        from securesplit.core.config.table import TableConfig
        from securesplit.core.tables.id_lists import read_ids

        rules = TableConfig.parse({"normalize": normalize or ()}, "The flags").normalize
        people = [*(named or []), *(read_ids(ids, id_column) if ids else [])]
        if not (people and all(people)):
            raise InputError("Name at least one id, and no empty one, or give --ids FILE.")
        done = forgetting.forget(folder, people, rules)
    lines = [f"Removed from {path}." for path in done.changed]
    if not (done.changed or done.failures):
        lines.append("No file holds any of these ids. Check their spelling, or give --normalize.")
    for line in [*lines, *dict.fromkeys(done.notes)]:
        echo(plain(line).plain)
    if done.failures:
        failures = " ".join(dict.fromkeys(done.failures))
        raise RunError(f"Some files are unchanged. {failures} Then repeat this command.")
