"""From the cells of a table's id columns to one id a row, and the refusal of unusable ones.

Messages quote ids, so they are for the table's owner only.
"""

import logging
import re
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from securesplit.core import limits
from securesplit.core.config.read_options import option
from securesplit.core.errors import InputError
from securesplit.core.ids.keys import joined_columns
from securesplit.core.ids.rules import SEPARATORS, normalized, normalized_parts, whole_number

if TYPE_CHECKING:
    from securesplit.core.tables.table import Table

logger = logging.getLogger(__name__)

# 7.0, 1.2E+11, 1,234 or full-width digits: what spreadsheets and data frames make of an id.
_RESPELLED = re.compile(
    rf"\d++\.0+|\d([.,]\d+[eE]\+?|[eE]\+)\d+|\d{{1,3}}([.,{SEPARATORS}]\d{{3}})+|[\uff10-\uff19]+",
    re.ASCII,
)
# Beyond this a floating-point number has lost digits, and keeps the spelling that is warned of.
_EXACT = {"FLOAT": 2**24, "DOUBLE": 2**53}
# Finding a row's line reads the file again.
_SHOWN_COLLISIONS = 3


def written_ids(table: "Table") -> list[str]:
    """Before any is read as a number. Stored digests of the data are made of these."""
    columns = [_cells(table, name) for name in table.id_columns]
    return joined_columns(columns) if len(columns) > 1 else columns[0]


def formed_ids(table: "Table", rules: Sequence[str] = ()) -> list[str]:
    """Without `rules`, as the table spells them. An id that lacks a part is empty."""
    if len(table.id_columns) == 1:
        return normalized(_parts(table, *table.id_columns), rules)
    columns = [normalized_parts(_parts(table, name), rules) for name in table.id_columns]
    ids = joined_columns(columns)
    if all(map(all, columns)):
        return ids
    return [id_ if all(parts) else "" for id_, *parts in zip(ids, *columns, strict=True)]


def _cells(table: "Table", column: str) -> list[str]:
    # One more than a table may have, so that a larger one is refused without being copied.
    sql = f"SELECT coalesce(word, '') FROM one LIMIT {limits.IDS + 1}"
    cells: list[str] = table.query(column, sql)[0].tolist()
    return cells


def _parts(table: "Table", column: str) -> list[str]:
    """The rule `numbers` needs no other side's agreement where it only undoes how a table was
    stored: under the read option ids=numbers, and where a column holds numbers and no spelling."""
    cells, kind = _cells(table, column), table.types.get(column, "")
    if table.options.ids == "text" or not (column in table.numeric or table.options.ids):
        return cells
    if exact := _EXACT.get(kind):
        cells = ["" if cell == "nan" else cell for cell in cells]
        return [whole_number(one) if abs(float(one or 0)) <= exact else one for one in cells]
    return cells if kind.endswith(("INT", "INTEGER")) else normalized_parts(cells, ["numbers"])


def refuse_unusable(table: "Table", rules: Sequence[str], fix: str) -> None:
    """An id that is empty or too long."""
    if all(table.ids) and 4 * max(map(len, table.ids), default=0) <= limits.ID_BYTES:
        return
    for row, id_ in enumerate(table.ids):
        if 0 < len(id_.encode()) <= limits.ID_BYTES:
            continue
        names, problem = table.id_columns, f"is longer than {limits.ID_BYTES} bytes"
        if not id_:
            parts = {name: _parts(table, name)[row] for name in names}
            empty = next(name for name in names if not normalized_parts([parts[name]], rules)[0])
            names, problem = (empty,), "is empty once normalised" if parts[empty] else "is empty"
        raise InputError(
            f"{table.path}, {table.place(row)}: the id in {' and '.join(map(repr, names))} "
            f"{problem}. {fix}, or mend or remove that row."
        )


def refuse_repeats(table: "Table", rules: Sequence[str], id_setting: str) -> None:
    if not (count := len(table.ids) - len(set(table.ids))):
        return
    first: dict[str, int] = {}
    rows = ((first.setdefault(id_, row), row) for row, id_ in enumerate(table.ids))
    pairs = [(one, other) for one, other in rows if one != other]
    spelt = formed_ids(table) if rules else table.ids
    for one, other in pairs:
        if spelt[one] == spelt[other]:
            raise InputError(
                f"{table.path} has the id {spelt[one]!r} on {table.place(one)} and on "
                f"{table.place(other)}. Keep one row for each id, or check {id_setting}, which "
                "may name several columns. A partner's table of events needs the key events, or "
                "--events."
            )
    lines = [
        f"  {spelt[one]!r} on {table.place(one)} and {spelt[other]!r} on {table.place(other)} "
        f"are both {table.ids[one]!r}"
        for one, other in pairs[:_SHOWN_COLLISIONS]
    ]
    lines += [f"  and {count - len(lines):,} more"] * (count > len(lines))
    raise InputError(
        "\n".join(
            [
                f"{table.path} has ids that collide once normalised by [{', '.join(rules)}]:",
                *lines,
                "Keep one row for each person. If these are different people, take the rule out "
                "of `normalize` on every side.",
            ]
        )
    )


def warn_of_formatted_numbers(table: "Table") -> None:
    parts: Iterable[str] = table.ids
    if len(table.id_columns) > 1:
        parts = (part for id_ in table.ids for part in id_.split("|"))
    if count := sum(1 for _ in filter(_RESPELLED.fullmatch, parts)):
        logger.warning(
            "%s: %d ids look like formatted numbers (a decimal point, an exponent, grouped or wide "
            "digits). Ids are compared as text, so the other parties must spell them the same way; "
            "%s reads 7.0 and 007 as 7.",
            *(table.path, count, option("ids", "numbers")),
        )
