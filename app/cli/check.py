"""The `check` command."""

from pathlib import Path
from typing import Annotated

from rich import box
from rich.console import Console
from rich.table import Table
from typer import Argument, Option

from securesplit.cli import flags
from securesplit.core.errors import InputError
from securesplit.terminal import plain, showing_logs


def check(
    file: Annotated[Path, Argument(metavar="FILE", help="A CSV or Parquet file or folder.")],
    id_column: flags.OptionalId = None,
    label: Annotated[
        str | None, Option(metavar="COL", help="The column to predict, if the file has it.")
    ] = None,
    read: flags.Read = None,
    normalize: flags.Normalize = None,
    text: flags.Text = None,
    images: flags.Images = None,
    events: flags.Events = None,
    windows: flags.Windows = None,
    time_zone: flags.TimeZone = None,
) -> None:
    """Show how each column of a table will be read, and what is wrong. Nothing is sent."""
    with showing_logs(verbose=False):
        from securesplit.core.config.loader import load_party
        from securesplit.core.config.read_options import ReadOptions
        from securesplit.core.ids.shapes import in_words, shapes_of
        from securesplit.core.inputs.checking import check_table
        from securesplit.core.inputs.features import read_events
        from securesplit.core.tables.table import open_table

        keys: dict[str, object] = {"path": file, "id": id_column, "text": text or ()}
        keys |= {"normalize": normalize or (), "read": ReadOptions.from_flags(read or [])}
        own = load_party(None, keys | flags.event_keys(events, windows, time_zone))
        table = read_events(own).table if own.events else open_table(own)
        checked = check_table(table, label, images)
    grid = Table("Column", "Read as", "Empty", "Values", box=box.SIMPLE_HEAD, show_edge=False)
    grid.columns[2].justify = "right"
    for column in grid.columns:
        column.overflow = "fold"
    for one in checked.readings:
        empty = "" if one.empty is None else f"{one.empty:,}"
        grid.add_row(*map(plain, (one.column, one.read_as, empty, one.values)))
    console = Console(highlight=False)
    console.print(plain(f"The ids {in_words(shapes_of(table.ids))}.\n"), soft_wrap=True)
    console.print(grid)
    if checked.problems:
        raise InputError("\n".join(checked.problems))
    parts = filter(None, [f"{len(table.ids):,} rows", checked.summary])
    console.print(plain(f"\n{'; '.join(parts)}."), soft_wrap=True)
    if checked.codes:
        note = (
            "Codes are whole numbers that name things. A job of format 2 reads them as categories, "
            "unless the read option numbers lists them; one of format 1 reads them as numbers."
        )
        console.print(plain(note), soft_wrap=True)
