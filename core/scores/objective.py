"""The loss that a score is fitted by."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

# So many scores and what is worked out from them stay in the processor's cache.
_SCORES_AT_ONCE = 16_384


@dataclass(frozen=True)
class Objective:
    """Scores are rows x outputs: log-odds for two classes, a logit each for more, or amounts."""

    classes: int
    """0 for regression."""
    stray: float = 0
    """The chance that a label was replaced by a given other class. The scores describe the true
    labels all the same, since the loss is that of their predictions after the same noise."""

    @property
    def outputs(self) -> int:
        return self.classes if self.classes > 2 else 1

    @property
    def signal(self) -> float:
        """What the noise leaves of a difference between two chances."""
        return 1 - self.classes * self.stray

    def start(self, targets: Floats, weights: Floats) -> Floats:
        """The best constant score."""
        if not self.classes:
            return np.array([np.average(targets, weights=weights)])
        seen = (np.bincount(targets.astype(int), weights, self.classes) + 1) / (weights.sum() + 2)
        # Noise can hide a rare class altogether, so no share goes below its standard error.
        floor = np.sqrt(self.stray / len(targets))
        logits: Floats = np.log(np.maximum(seen - self.stray, floor))
        return np.asarray(logits - logits.mean() if self.classes > 2 else logits[1:] - logits[0])

    def __call__(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats, Floats]:
        """Each row's loss, and each score's gradient and expected curvature."""
        if not self.classes:
            errors = scores - targets[:, None]
            return errors[:, 0] ** 2 / 2, errors, np.ones_like(errors)
        kept = self.signal
        if self.classes == 2:
            noisy, gradients, curvature = self._of_two(scores, targets)
            return -np.log(np.abs(noisy[:, 0] + (targets - 1))), gradients, curvature
        chances = np.exp((scores - scores.max(1, keepdims=True)).clip(-30))
        chances /= chances.sum(1, keepdims=True)
        noisy, own = self.stray + kept * chances, (np.arange(len(targets)), targets.astype(int))
        gradients = chances.copy()
        gradients[own] -= 1
        gradients *= (kept * chances[own] / noisy[own])[:, None]
        curvature = (kept * chances * (1 - chances)) ** 2 / (noisy * (1 - noisy)).clip(1e-12)
        return -np.log(noisy[own]), gradients, curvature

    def slopes(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats]:
        """The gradient and curvature alone, which is quicker."""
        return (self._of_two if self.classes == 2 else self)(scores, targets)[1:]

    def _of_two(self, scores: Floats, targets: Floats) -> tuple[Floats, Floats, Floats]:
        """Exact enough in 32 bits too, since no chance is found as 1 less the other."""
        odds = np.exp(scores.clip(-30, 30))
        against = self.signal / (1 + odds)
        favour = odds * against
        noisy, slope = self.stray + favour, favour / (1 + odds)
        ratio = slope / (noisy * (self.stray + against))
        return noisy, (noisy - targets[:, None]) * ratio, slope * ratio


@dataclass(frozen=True)
class Sample:
    """Training targets, and the fold that each row is held out in."""

    objective: Objective
    targets: Floats
    weights: Floats
    folds: Ints
    start: Floats
    """What every score is added to."""

    def take(self, rows: Ints | NDArray[np.bool_] | slice) -> Self:
        own = {name: getattr(self, name)[rows] for name in ("targets", "weights", "folds")}
        return replace(self, **own)

    def in_32_bits(self) -> Self:
        """With two classes, where that halves the time of `slopes`."""
        kind = np.float32 if self.objective.classes == 2 else np.float64
        return replace(self, targets=self.targets.astype(kind), weights=self.weights.astype(kind))

    def loss(self, scores: Floats) -> tuple[float, Floats, Floats]:
        """The weighted loss of all rows, with its gradient and curvature."""
        losses, gradient, curvature = self.objective(scores + self.start, self.targets)
        weights = self.weights[:, None]
        return float((losses * self.weights).sum()), gradient * weights, curvature * weights

    def slopes(self, scores: Floats) -> NDArray[np.float32]:
        """The gradient and the curvature, as LightGBM takes them."""
        slopes = np.empty((2, *scores.shape), np.float32)
        for some in self._pieces():
            given = (scores[some] + self.start).astype(self.targets.dtype, copy=False)
            found = self.objective.slopes(given, self.targets[some])
            for values, out in zip(found, slopes, strict=True):
                np.multiply(values, self.weights[some, None], out[some])
        return slopes

    def total(self, scores: Floats) -> float:
        """The loss alone."""
        return sum(self.take(some).loss(scores[some])[0] for some in self._pieces())

    def _pieces(self) -> Iterator[slice]:
        size = _SCORES_AT_ONCE // len(self.start)
        return (slice(start, start + size) for start in range(0, len(self.targets), size))
