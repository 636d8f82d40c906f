"""Some rows of a table of inputs, without a copy of them, and which of them are alike."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from securesplit.core.scores.objective import Floats, Ints, Sample

_CELLS_AT_ONCE = 1_000_000
# Fewer rows are fitted quickly as they are, and have too little to spare for any rounding.
_LEAST_TO_MERGE = 10_000


@dataclass(frozen=True)
class Rows:
    table: NDArray[Any]
    places: Ints

    @classmethod
    def of(cls, table: NDArray[Any], places: Ints | None = None) -> Self:
        return cls(table, np.arange(len(table)) if places is None else places)

    def __len__(self) -> int:
        return len(self.places)

    def take(self, which: Any) -> Self:
        return replace(self, places=self.places[which])

    def some(self, most: int, random: np.random.Generator) -> Self:
        """All rows if they are few enough, and otherwise a random choice."""
        if len(self) <= most:
            return self
        return self.take(np.sort(random.choice(len(self), most, replace=False)))

    def array(self) -> Floats:
        return self.table.take(self.places, 0)

    def columns(self, slots: list[int]) -> Floats:
        return self.table[self.places[:, None], slots]

    def pieces(self, outputs: int = 1) -> Iterator[Floats]:
        cells = len(self) * self.table.shape[1] * outputs
        for places in np.array_split(self.places, min(1 + cells // _CELLS_AT_ONCE, len(self))):
            yield self.table.take(places, 0)

    def kinds(self) -> Ints | None:
        """A number from 0 that equal rows share, or None if most rows are unlike any other."""
        kinds = np.zeros(len(self), np.int64)
        for slot in range(self.table.shape[1]):
            kinds = _refined(kinds, self.table[self.places, slot])
            if 2 * kinds.max(initial=0) >= len(self):
                return None
        return kinds


def merged(rows: Rows, sample: Sample, most: int | None = None) -> tuple[Rows, Sample, Any]:
    """Rows with the same inputs, target and fold as one row that has the weight of them all, but
    of no more than `most`; and for each former row, the new one. A side with few columns has
    many such rows, and a fit takes time by the row."""
    if len(rows) >= _LEAST_TO_MERGE and (kinds := rows.kinds()) is not None:
        kinds = _refined(_refined(kinds, sample.targets), sample.folds)
        if most:
            order, counts = kinds.argsort(stable=True), np.bincount(kinds)
            within = np.arange(len(kinds)) - np.repeat(counts.cumsum() - counts, counts)
            kinds[order] = (within % most == 0).cumsum() - 1
        if len(first := one_of_each(kinds)) <= 0.75 * len(rows):
            weights: Any = np.bincount(kinds, sample.weights)
            return rows.take(first), replace(sample.take(first), weights=weights), kinds
    return rows, sample, slice(None)


def one_of_each(kinds: Ints) -> Ints:
    """For each number up to the largest, a row that has it; the first row if none has."""
    rows = np.zeros(kinds.max() + 1, np.int64)
    rows[kinds] = np.arange(len(kinds))
    return rows


def _refined(kinds: Ints, values: NDArray[Any]) -> Ints:
    distinct, places = np.unique(values, return_inverse=True)
    if not kinds.any():
        return places
    return np.unique(kinds * len(distinct) + places, return_inverse=True)[1]
