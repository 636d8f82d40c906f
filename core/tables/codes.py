"""Telling whole numbers that name things from those that measure them."""

import numpy as np
from numpy.typing import NDArray

_LEAST_VALUES, _LEAST_RANGE = 21, 200
# A fraction among so many saves sorting the whole column.
_FIRST_ROWS = 1_000
# How many times as often a code recurs as the numbers next to it occur.
_LONELINESS = 3
# Prices, terms in months and counts of days favour one remainder by one of these.
_STEPS = (2, 3, 5, 7, 10)


def are_codes(values: NDArray[np.float64]) -> bool:
    """A quantity that recurs has neighbours that do too, unless it is round, as zero and prices
    are. So codes are many values that are not round, and recur while their neighbours do not."""
    if (values[:_FIRST_ROWS] > np.floor(values[:_FIRST_ROWS])).any():
        return False
    values = values[~np.isnan(values)]
    distinct, counts = np.unique(values, return_counts=True)
    if not _LEAST_VALUES <= len(distinct) <= len(values) / 2 or distinct[0] < 0:
        return False
    if np.ptp(distinct) < _LEAST_RANGE or distinct[-1] > 2**53 or (distinct % 1).any():
        return False
    touching = np.diff(distinct) == 1
    below, above = np.append(0, counts[:-1] * touching), np.append(counts[1:] * touching, 0)
    lonely = (counts > 1) & (counts > _LONELINESS * (below + above) / 2)
    if counts[lonely & (distinct % 5 != 0)].sum() <= len(values) / 3:
        return False
    codes = distinct[lonely].astype(np.int64)
    return all(np.bincount(codes % step).max() / len(codes) < 1 / step + 0.35 for step in _STEPS)
