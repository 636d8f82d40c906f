"""Whether a column of labels holds classes or amounts, and reading it as amounts."""

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.sides import Task
from securesplit.core.errors import InputError
from securesplit.core.tables.codes import are_codes
from securesplit.core.tables.columns import FEW_VALUES, Columns
from securesplit.core.tables.table import Table
from securesplit.core.tasks.labels import LabelTable

# Amounts are put in so many equal groups wherever classes are needed: to split, and to defend.
STRATA = 4
_LARGEST = 1e30


def plain_task(table: Table, column: str) -> Task | None:
    """None if the values could be either."""
    reader = Columns(table, table.options.missing)
    if len(set(reader.categories(column)[0]) - {""}) <= 2:
        return "classification"
    if reader.kinds([column])[column] != "number":
        return "classification"
    values = numbers(table, column)
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    whole = (distinct % 1 == 0).all()
    if not whole and 2 * len(distinct) > counts.sum():
        return "regression"
    # Numbered classes count up from 0 or 1 and have about as many rows each.
    numbered = whole and distinct[0] in (0, 1) and np.ptp(distinct) == len(distinct) - 1
    even = np.median(counts) >= 5 and counts.max() < 4 * counts.min()
    if len(distinct) <= FEW_VALUES or (numbered and even) or are_codes(values):
        return None
    return "regression"


def numbers(table: Table, column: str) -> NDArray[np.float64]:
    """With NaN for no value."""
    reader = Columns(table, table.options.missing)
    values = reader.quantities(column, "number", reader.spellings({column: "number"})[column])
    if len(wild := np.flatnonzero(np.abs(values) > _LARGEST)):
        raise InputError(
            f"{table.path}, {table.place(wild[0])}: {column!r} is infinite or above {_LARGEST:g}. "
            "Correct it, or empty the cell."
        )
    return values


def find_amounts(table: Table, column: str, setting: str) -> LabelTable:
    amounts = numbers(table, column)
    known = ~np.isnan(amounts)
    if len(np.unique(amounts[known])) < 2:
        raise InputError(
            f"{table.path}: {column!r} has no two different amounts, so there is nothing to learn. "
            f"Check {setting}."
        )
    strata = edges_of(amounts[known], STRATA).searchsorted(amounts)
    return LabelTable(table, (), np.where(known, strata, -1), amounts)


def edges_of(amounts: NDArray[np.float64], bins: int) -> NDArray[np.float64]:
    """The ends of about equal bins but the last: at least one, and none below which all lie."""
    values, counts = np.unique(amounts, return_counts=True)
    shares = counts.cumsum()[: max(len(values) - 1, 1)] / len(amounts)
    nearest = [np.abs(shares - part / bins).argmin() for part in range(1, bins)]
    return np.asarray(values[np.unique(nearest)])
