"""A network meets its caps on the way in.

Noise on its blocks would cancel between two epochs, and the operator's gradients decide what the
blocks hold. But no block can tell more than the inputs do, so these are audited and noised.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from securesplit.client.privacy import noise
from securesplit.client.privacy.attackers import recoverable, standardised
from securesplit.client.privacy.cap import (
    Caps,
    Measures,
    cannot_meet,
    exceeded,
    largest_allowed,
    targets_of,
)
from securesplit.client.privacy.truth import FEWEST_ROWS, Truth
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.scores.objective import Floats, Ints
from securesplit.core.seeds import generator
from securesplit.core.tables.table import Table

# With less than this share kept, a column is left out.
_LEAST_KEPT = 0.005
# A column may tell in company what it does not tell alone.
_LEAST_TELLING = 0.02
_RANDOM_FEATURES, _PAIRS_WITH_TREES = 128, 100


def plan(table: Table, fitted: dict[str, Any], trained: Ints, seed: int, caps: Caps) -> Measures:
    """Each column gets noise by how much it alone tells of a capped one, which it may itself be.
    One level scales them all, and the audit of all inputs together sets that."""
    encoder, truth = TableEncoder.from_state(fitted), Truth.of(table, fitted, seed)
    targets, unmeasured = targets_of(caps, truth)
    # A text may tell of any capped column, and it cannot be noised.
    unmeasured += [name for name in encoder.texts if name not in unmeasured]
    inputs, ids = encoder.encode(table), [table.ids[row] for row in truth.rows]
    slots = {name: one for name, one in slots_of(encoder).items() if name not in unmeasured}
    if not slots:
        raise cannot_meet(unmeasured)
    few, trees = Truth.of(table, fitted, seed, FEWEST_ROWS), len(slots) * len(targets)
    telling = {
        name: _telling(name, inputs[few.rows][:, one], few, targets, trees <= _PAIRS_WITH_TREES)
        for name, one in slots.items()
    }
    order, categorical = sorted(slots, key=lambda name: -telling[name]), encoder.categorical
    usual = {
        name: noise.marginal(inputs[:, one][trained], categorical[one.start])
        for name, one in slots.items()
    }
    draws = {name: noise.uniform(seed, name, ids, noise.draws_for(usual[name])) for name in slots}
    sample = inputs[truth.rows]

    def shares(level: float) -> dict[str, float]:
        kept = {name: min(level / telling[name], 1) for name in order}
        return {name: share for name, share in kept.items() if share >= _LEAST_KEPT}

    def fails(level: float) -> list[str]:
        parts = [
            noise.noised(sample[:, slots[name]], usual[name], kept, draws[name])
            for name, kept in shares(level).items()
        ]
        return exceeded(_expanded(np.hstack(parts), seed), truth, targets) if parts else []

    level: float | None = max(telling.values())
    if level and (over := fails(level)):
        level = largest_allowed(fails, 2 * _LEAST_KEPT * min(telling.values()), level)
        if level is None:
            raise cannot_meet(over)
    kept = shares(level or 0)
    noised = {name: share for name, share in kept.items() if share < 1}
    return Measures(
        left_out=[name for name in encoder.names if name not in kept],
        kept=noised,
        marginals={name: usual[name] for name in noised},
    )


def apply(
    measures: Measures, inputs: Any, encoder: TableEncoder, ids: Sequence[str], seed: int
) -> None:
    """Change `inputs` in place."""
    slots = slots_of(encoder)
    for name in measures.left_out:
        inputs[:, slots[name]] = 0
    for name, kept in measures.kept.items():
        usual = measures.marginals[name]
        draws = noise.uniform(seed, name, ids, noise.draws_for(usual))
        inputs[:, slots[name]] = noise.noised(inputs[:, slots[name]], usual, kept, draws)


def slots_of(encoder: TableEncoder) -> dict[str, slice]:
    ends = np.searchsorted(encoder.slots, range(len(encoder.names) + 1)).tolist()
    return {name: slice(*ends[n : n + 2]) for n, name in enumerate(encoder.names)}


def _telling(name: str, inputs: Any, truth: Truth, targets: Caps, trees: bool) -> float:
    """The most that one column's inputs tell of a capped column, as a multiple of the cap."""
    others = [other for other in targets if other != name and other in truth.columns]
    figures = recoverable(inputs, truth, others, trees) | ({name: 1} if name in targets else {})
    return max([_LEAST_TELLING, *(figure / targets[one] for one, figure in figures.items())])


def _expanded(inputs: Any, seed: int) -> Floats:
    """With a random hidden layer, so that the linear attacker has what a network would give it."""
    inputs, random = standardised(inputs), generator(seed, "random features")
    weights = random.normal(size=(inputs.shape[1], _RANDOM_FEATURES)) / inputs.shape[1] ** 0.5
    hidden = inputs @ weights + random.normal(size=_RANDOM_FEATURES)
    return np.hstack([inputs, hidden.clip(0)])
