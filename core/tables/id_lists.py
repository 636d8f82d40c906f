"""A file that only names people, as `predict --ids` and `forget --ids` take it."""

import logging
import re
from pathlib import Path

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.tables.id_columns import refuse_unusable
from securesplit.core.tables.sources.files import Files
from securesplit.core.tables.table import find_id_columns, load_table, name_key

logger = logging.getLogger(__name__)


def read_ids(path: Path, named: str | None = None) -> list[str]:
    """Those in the columns that are `named`, or in the one called `id`, or else in the first one.
    Repeats stay."""

    def choose(names: list[str], _: object) -> tuple[str, ...]:
        if named:
            return find_id_columns(path, names, named, "Correct --id")
        return (next((name for name in names if name_key(name) == "id"), names[0]),)

    table, _ = load_table(Files(path), ReadOptions(), named or "id", choose, may_be_empty=True)
    refuse_unusable(table, (), "Name the column of ids with --id")
    ids = table.ids
    if table.csv and not named:
        ids = _from_first_line(path, table.id_columns[0], ids, bool(table.columns))
    if not ids:
        raise InputError(f"{path} has a header and no ids. Add one id a line.")
    return ids


def _from_first_line(path: Path, top: str, ids: list[str], more_columns: bool) -> list[str]:
    """A file of one column that is not headed `id` could be a bare list. Its first line counts as
    an id unless it is a name that ends in "id", or has no digit where all other lines have."""
    digit = re.compile(r"\d").search
    is_header = re.fullmatch(r"(?i:(.*[\W_])?id)|.*[a-z]I[dD]", top) or (
        not digit(top) and (more_columns or (ids and all(map(digit, ids))))
    )
    if not is_header and more_columns:
        raise InputError(f"{path} seems to have no header. Add one that calls the ids 'id'.")
    if is_header and not more_columns and name_key(top) != "id":
        logger.warning("%s: the first line is read as a header. Put 'id' above a bare list.", path)
    return ids if is_header else [top, *ids]
