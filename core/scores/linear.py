"""A ridge-penalised linear model on the sparse basis. It wins on small tables and on codes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from securesplit.core.scores.basis import Basis, Group
from securesplit.core.scores.objective import Floats, Sample
from securesplit.core.scores.rows import Rows, merged

# The variance that a group's weights are thought to have before the labels are seen, and how
# many weights' worth of evidence that belief counts for.
_VARIANCES, _PRIOR_WEIGHTS = {"slope": 0.1, "curve": 0.2, "levels": 0.4, "codes": 1.5}, 2
_UPDATES = 3
# The update underrates levels that have few rows each, and their order matters more than size.
_CODES_ALLOWANCE = 2
# Rows times inputs times outputs. More rows teach a linear model little, and cost memory.
_MOST_CELLS = 5_000_000


@dataclass(frozen=True)
class Linear:
    basis: Basis
    weights: Floats
    """Folds x features x outputs. The last feature is a constant."""

    @classmethod
    def fit(cls, basis: Basis, rows: Rows, sample: Sample, random: np.random.Generator) -> Self:
        folds = sample.folds.max() + 1
        most = max(_MOST_CELLS // (rows.table.shape[1] * len(sample.start)), 20_000)
        chosen = np.sort(random.permutation(len(rows))[:most])
        rows, sample, _ = merged(rows.take(chosen), sample.take(chosen))
        groups = list(basis.groups(rows.take(slice(1)).array(), training=True))
        features = _features(basis, rows, groups)
        # All slopes share one variance, since each has too few weights to show its own.
        shared = [0 if group.kind == "slope" else n for n, group in enumerate(groups, 1)]
        widths = [group.width for group in groups]
        owners, kinds = np.repeat(shared, widths), np.repeat([g.kind for g in groups], widths)
        prior = np.array([_VARIANCES[kind] for kind in kinds])
        variances = _evident_variances(features, sample, owners, prior)
        variances[kinds == "codes"] *= _CODES_ALLOWANCE
        parts = [sample.folds != fold for fold in range(folds)]
        weights = [solve(features[part], sample.take(part), variances) for part in parts]
        return cls(basis, np.stack(weights))

    def scores(self, inputs: Floats, fold: int | None) -> Floats:
        """Of training rows by the model of their `fold`, or of others by the mean of all."""
        weights = self.weights.mean(0) if fold is None else self.weights[fold]
        parts = self._parts(inputs, weights, training=fold is not None)
        return np.asarray(weights[-1] + sum(part for _, part in parts))

    def effects(self, inputs: Floats) -> Floats:
        """Rows x outputs x inputs: what each adds to the score."""
        effects = np.zeros((inputs.shape[1], self.weights.shape[2], len(inputs)))
        for slots, part in self._parts(inputs, self.weights.mean(0), training=False):
            for slot in slots:
                effects[slot] += part.T / len(slots)
        return effects.T

    def _parts(
        self, inputs: Floats, weights: Floats, training: bool
    ) -> Iterator[tuple[list[int], Floats]]:
        start = 0
        for group in self.basis.groups(inputs, training):
            yield group.slots, group.times(weights[start : (start := start + group.width)])


def _features(basis: Basis, rows: Rows, like: list[Group]) -> Any:
    """Sparse, rows x features, filled in place. The groups of any rows are `like` these rows'."""
    entries, width = sum(len(group.places) for group in like) + 1, sum(g.width for g in like) + 1
    index = np.int32 if len(rows) * entries < 2**31 else np.int64
    places = np.full((len(rows), entries), width - 1, index)
    values, done = np.ones(places.shape), 0
    for piece in rows.pieces(entries // rows.table.shape[1] + 1):
        here, entry, start = slice(done, done := done + len(piece)), 0, 0
        for group in basis.groups(piece, training=True):
            own = slice(entry, entry := entry + len(group.places))
            places[here, own], values[here, own] = group.places.T + start, group.values.T
            start += group.width
    starts = np.arange(0, places.size + 1, entries, dtype=places.dtype)
    features = scipy.sparse.csr_array((values.ravel(), places.ravel(), starts), (len(rows), width))
    features.eliminate_zeros()
    return features


def squared(features: Any) -> Any:
    """Transposed. It shares all but the values."""
    parts = (features.data**2, features.indices, features.indptr)
    return scipy.sparse.csc_array(parts, features.shape[::-1])


def _evident_variances(features: Any, sample: Sample, owners: Any, prior: Floats) -> Floats:
    """MacKay's evidence updates, which find each group's penalty without a search."""
    variances, weights = prior, None
    for _ in range(_UPDATES):
        weights = solve(features, sample, variances, weights)
        information = (squared(features) @ sample.loss(features @ weights)[2])[:-1]
        determined = information / (information + 1 / variances[:, None])
        sizes, counts = (np.bincount(owners, one.sum(1)) for one in (weights[:-1] ** 2, determined))
        variances = (sizes[owners] + _PRIOR_WEIGHTS * prior) / (counts[owners] + _PRIOR_WEIGHTS)
    return variances


def solve(features: Any, sample: Sample, variances: Floats, first: Floats | None = None) -> Floats:
    penalties = np.append(1 / variances, 0.1)[:, None]
    curvature = sample.loss(np.zeros((len(sample.targets), len(sample.start))))[2]
    # In these units every weight has about the same curvature, which L-BFGS needs.
    units = 1 / np.sqrt(squared(features) @ curvature + penalties)
    transposed = features.T

    def cost(scaled: Floats) -> tuple[float, Floats]:
        weights = scaled.reshape(units.shape) * units
        loss, gradient, _ = sample.loss(features @ weights)
        slope = (transposed @ gradient + penalties * weights) * units
        return loss + (penalties * weights**2).sum() / 2, slope.ravel()

    start = np.zeros(units.size) if first is None else (first / units).ravel()
    found = scipy.optimize.minimize(
        cost, start, jac=True, method="L-BFGS-B", options={"maxiter": 100, "ftol": 1e-6}
    )
    return np.asarray(found.x.reshape(units.shape) * units)
