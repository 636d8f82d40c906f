"""Cells that a caller gives as text, in place of a file."""

import datetime
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.tables.cell_store import open_store
from securesplit.core.tables.columns import Kind, Spelling
from securesplit.core.tables.sources.base import Part
from securesplit.core.tables.table import Table

# What messages call them.
REQUEST = Path("The request")

_NUMBER = re.compile(r"[-+]?[0-9]{1,99}(\.[0-9]{1,99})?([eE][-+]?[0-9]{1,2})?")
_ISO = re.compile(
    r"[12][0-9]{3}-[0-9]{2}-[0-9]{2}([T ][0-2][0-9](:[0-5][0-9]){2}(\.[0-9]{1,6})?(Z|\+00)?)?"
)


def table_of(cells: Mapping[str, Sequence[str]], rows: int, options: ReadOptions) -> Table:
    """Its rows are numbered. Making and reading it takes some tenths of a second."""
    database, ids = open_store(), [str(row) for row in range(rows)]
    columns = [ids, *([cell or None for cell in column] for column in cells.values())]
    each = ", ".join(f"unnest(?::VARCHAR[]) AS c{n}" for n in range(len(columns)))
    database.execute(f"CREATE TABLE cells AS SELECT {each}", columns)
    parts = [Part(rows)]
    return Table(REQUEST, options, ids, ("",), [*cells], ["", *cells], {}, parts, database)


def plain_quantities(
    cells: Sequence[str], kind: Kind, spelling: str | None, options: ReadOptions, missing: set[str]
) -> NDArray[np.float64] | None:
    """What `Columns.quantities` would give, without a table; None unless every cell is empty, one
    of `missing`, a bare number or an ISO date."""
    point = "comma" not in (Spelling.parse(spelling).way, options.decimal)
    values = np.full(len(cells), np.nan)
    for row, cell in enumerate(cells):
        if not cell or cell.lower() in missing:
            continue
        if kind == "number":
            if not _NUMBER.fullmatch(cell) or ("." in cell and not point):
                return None
            values[row] = float(cell)
        elif options.date_format or not _ISO.fullmatch(cell):
            return None
        else:
            try:
                moment = datetime.datetime.fromisoformat(cell)
            except ValueError:
                return None
            values[row] = moment.replace(tzinfo=datetime.UTC).timestamp()
    return values
