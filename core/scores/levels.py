"""The values of a column, or of a pair of columns, that the training rows had."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from securesplit.core.scores.objective import Floats, Ints
from securesplit.core.scores.rows import Rows

# With more values than this, a column has too few rows of each to be split on directly.
WIDE = 32
_MOST = 200_000
# Above any category's number, and exact in a float when squared.
_RADIX = 2.0**24


@dataclass(frozen=True)
class Levels:
    slots: list[int]
    keys: Floats
    counts: Ints

    @classmethod
    def fit(cls, rows: Rows, slots: list[int]) -> Self:
        keys, counts = np.unique(_keys(rows.columns(slots)), return_counts=True)
        kept = np.sort(np.argsort(-counts, stable=True)[:_MOST])
        return cls(slots, keys[kept], counts[kept])

    def find(self, inputs: Floats) -> Ints:
        """Each row's level, or -1."""
        keys = _keys(inputs[:, self.slots])
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, places, -1)

    def frequency(self, inputs: Floats, training: bool) -> Floats:
        """The log of how many other rows have each row's level. It needs no labels."""
        places = self.find(inputs)
        return np.log1p(np.where(places < 0, 0, self.counts[places] - training))


def _keys(columns: Floats) -> Floats:
    values = np.where(np.isnan(columns), -0.5, columns.astype(np.float64))
    return values[:, 0] if values.shape[1] == 1 else values[:, 0] * _RADIX + values[:, 1]
