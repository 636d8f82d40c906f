"""The sparse features of the linear model, in groups that each get a penalty of their own."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import scipy

from securesplit.core.scores.levels import WIDE, Levels
from securesplit.core.scores.objective import Floats, Ints
from securesplit.core.scores.rows import Rows

_RANKS = np.linspace(0.002, 0.998, 65)
_HATS = 7
_CROSSED_COLUMNS, _MOST_WHOLE_VALUES = 6, 5_000
# A pair of columns has many levels with few rows each, so its features count for less.
_PAIR_SIZE = 0.6
# Enough to place a quantity's knots.
_MOST_ROWS = 200_000


class Group(NamedTuple):
    """Sparse features, as the few that each row has."""

    places: Ints
    """Entries x rows: which feature, out of `width`."""
    values: Floats
    width: int
    slots: list[int]
    """The inputs that it is made from."""
    kind: str
    """'slope', 'curve', 'levels', or 'codes' for levels that are many."""

    def times(self, weights: Floats) -> Floats:
        """Rows x outputs, from weights that are features x outputs."""
        pairs = zip(self.places, self.values, strict=True)
        return np.asarray(sum(weights.take(at, 0) * values[:, None] for at, values in pairs))


@dataclass(frozen=True)
class _Quantity:
    slot: int
    knots: Floats
    ranks: Floats
    mean: float
    spread: float

    @classmethod
    def fit(cls, values: Floats, slot: int) -> Self:
        present = np.sort(
            np.append(values[~np.isnan(values)], [0.0] * bool(np.isnan(values).all()))
        )
        knots = np.unique(np.quantile(present, _RANKS, method="nearest"))
        ranks = present.searchsorted(knots, "left") + present.searchsorted(knots, "right") + 1
        inner = present.clip(knots[0], knots[-1])
        spread = float(inner.std()) or 1.0
        return cls(slot, knots, ranks / (2 * len(present) + 2), float(inner.mean()), spread)

    def groups(self, values: Floats) -> Iterator[Group]:
        missing = np.isnan(values)
        # A little beyond the training range a trend goes on, and then it stops.
        inner = values.clip(self.knots[0] - self.spread, self.knots[-1] + self.spread)
        ranks = np.where(missing, 0.5, np.interp(values, self.knots, self.ranks))
        scaled = np.where(missing, 0, (inner - self.mean) / self.spread)
        slopes = np.array([scaled, scipy.special.ndtri(ranks), missing])
        places = np.broadcast_to(np.arange(len(slopes))[:, None], slopes.shape)
        yield Group(places, slopes, len(slopes), [self.slot], "slope")
        yield _hats(ranks, [self.slot])


@dataclass(frozen=True)
class Basis:
    quantities: list[_Quantity]
    levels: list[Levels]
    categorical: list[bool]

    @classmethod
    def fit(cls, rows: Rows, categorical: Sequence[bool], random: np.random.Generator) -> Self:
        quantities, levels, some = [], [], Rows.of(rows.some(_MOST_ROWS, random).array())
        for slot, is_category in enumerate(categorical):
            if is_category:
                levels.append(Levels.fit(rows, [slot]))
                continue
            values = some.table[:, slot].astype(np.float64)
            quantities.append(_Quantity.fit(values, slot))
            # Whole numbers may be codes as well, and the labels will tell.
            if not (values > np.floor(values)).any():
                found = Levels.fit(some, [slot])
                if len(found.keys) <= min(len(some) / 4, _MOST_WHOLE_VALUES):
                    levels.append(found)
        categories = [one for one in levels if categorical[one.slots[0]]]
        widest = sorted(categories, key=lambda one: -len(one.keys))[:_CROSSED_COLUMNS]
        for wider, other in itertools.combinations(widest, 2):
            if len(other.keys) > WIDE:
                pair = Levels.fit(rows, wider.slots + other.slots)
                levels += [pair] * (len(pair.keys) > 1.1 * len(wider.keys))
        return cls(quantities, levels, list(categorical))

    @property
    def codes(self) -> list[Levels]:
        """The categories with many values."""
        single = (one for one in self.levels if len(one.slots) == 1)
        return [one for one in single if self.categorical[one.slots[0]] and len(one.keys) > WIDE]

    def groups(self, inputs: Floats, training: bool) -> Iterator[Group]:
        for quantity in self.quantities:
            yield from quantity.groups(inputs[:, quantity.slot].astype(np.float64))
        for levels in self.levels:
            size = 1.0 if len(levels.slots) == 1 else _PAIR_SIZE
            many = self.categorical[levels.slots[0]] and len(levels.keys) > WIDE
            found, kind = levels.find(inputs)[None], "codes" if many else "levels"
            yield Group(
                found.clip(0), np.where(found < 0, 0, size), len(levels.keys), levels.slots, kind
            )
        for levels in self.codes:
            share = levels.frequency(inputs, training) / np.log1p(levels.counts.max())
            yield _hats(share, levels.slots)

    def state(self) -> dict[str, Any]:
        own = {"quantities": map(vars, self.quantities), "levels": map(vars, self.levels)}
        return vars(self) | {name: list(parts) for name, parts in own.items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        quantities = [_Quantity(**one) for one in state["quantities"]]
        return cls(quantities, [Levels(**one) for one in state["levels"]], state["categorical"])


def _hats(shares: Floats, slots: list[int]) -> Group:
    """Features whose weights are the corners of a broken line from 0 to 1."""
    along = shares * (_HATS - 1)
    left = np.minimum(along.astype(np.int64), _HATS - 2)
    values = np.array([1 - (along - left), along - left])
    return Group(np.array([left, left + 1]), values, _HATS, slots, "curve")
