"""A sample of a party's rows, with each column as an attacker would want to recover it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import NDArray

from securesplit.core.inputs.profile import read_columns
from securesplit.core.scores.objective import Floats, Ints
from securesplit.core.seeds import generator
from securesplit.core.tables.table import Table

MOST_ROWS, FEWEST_ROWS = 10_000, 2_000
_CELLS = 300_000
# Ten times what an operator is likely to have, so that the audit is the stronger attacker.
_KNOWN_ROWS = 2_000
# A category is judged by its commonest values.
_VALUES, _LEAST_SHARE = 8, 0.02
_LEAST_ROWS = 10


@dataclass(frozen=True)
class Column:
    wanted: Floats
    """Rows x targets: a quantity's rank, or a mark for each common value of a category."""
    counted: NDArray[np.bool_]
    """The rows on which a guess is judged: not those that are known, or have no value."""
    is_category: bool


@dataclass(frozen=True)
class Truth:
    rows: Ints
    """Positions in the table. The attacker is given the first `known` of them."""
    known: int
    columns: dict[str, Column]
    unmeasured: list[str]
    """Text, and inputs with too few differing values in the sample."""

    @classmethod
    def of(cls, table: Table, fitted: dict[str, Any], seed: int, most: int = MOST_ROWS) -> Self:
        """`fitted` is the table's stored preprocessing. The file's order does not matter."""
        count = max(min(most, MOST_ROWS, _CELLS // len(fitted["columns"])), FEWEST_ROWS)
        by_id = np.array(sorted(range(len(table.ids)), key=table.ids.__getitem__))
        rows = by_id[generator(seed, "exposure").permutation(len(by_id))[:count]]
        known = min(_KNOWN_ROWS, len(rows) // 2)
        tested = np.arange(len(rows)) >= known
        found = {
            column.name: None
            if column.kind == "text"
            else _column(values[rows], column.kind == "category", tested)
            for column, values in read_columns(table, fitted)
        }
        columns = {name: column for name, column in found.items() if column}
        return cls(rows, known, columns, [name for name in found if name not in columns])


def _column(values: Floats, is_category: bool, tested: NDArray[np.bool_]) -> Column | None:
    filled = ~np.isnan(values)
    counts = np.unique(values[filled & tested], return_counts=True)[1]
    if not is_category and counts.sum() - counts.max(initial=0) >= _LEAST_ROWS:
        ranks = np.full(len(values), 0.5)
        ranks[filled] = (scipy.stats.rankdata(values[filled]) - 0.5) / filled.sum()
        return Column(ranks[:, None], filled & tested, False)
    # Having no value counts as a value here.
    values = np.where(filled, values, np.inf)
    distinct, counts = np.unique(values[tested], return_counts=True)
    common = np.argsort(-counts, stable=True)[:_VALUES]
    least = max(min(_LEAST_SHARE * tested.sum(), counts.max() / 2), _LEAST_ROWS)
    common = common[(counts[common] >= least) & (tested.sum() - counts[common] >= _LEAST_ROWS)]
    marks = (values[:, None] == distinct[common]).astype(np.float64)
    return Column(marks, tested, True) if len(common) else None
