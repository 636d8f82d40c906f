"""What is usual for each party and class, learnt from blocks of which some may be poisoned.

Tensors are parties x rows (x width). NaN stands for a block that could not be assessed.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from securesplit.core.storage import State
from securesplit.defenses.quorum.gaussians import Gaussians, witnessed

FAILING_SCORE = 3.5
MIN_ROWS = 50
FEW_ROWS = 1000
MIN_CLASS_ROWS = 8
_MIN_SPREAD = 0.1
MAD_TO_DEVIATION = 1.4826
_FULL_WEIGHT_SCORE = 1.5
_HONEST_TAIL = 0.02
_FEW_FAILURES = 0.01
# No block fails in training unless it is this many times further out than usual.
NEAREST_FAILURE = math.log(2.5)
# Up to here a failing block still has some weight in the next fit. Without it, an honest tail that
# fails once looks further out at every refit.
_FURTHEST_FITTED = math.log(10)
_SPECK, _TIE_ROWS = math.log(100), 512


@dataclass(frozen=True)
class Scale:
    """Turns distances into scores: robust deviations above the median of the block's class."""

    median: Tensor
    spread: Tensor
    known: Tensor
    """The classes with enough rows. The others have the party's overall median and spread."""
    bar: Tensor
    """The score above which a block fails in training, parties x 1."""

    @classmethod
    def fit(cls, distances: Tensor, labels: Tensor, classes: int, tails: bool = False) -> Self:
        order = labels.argsort(stable=True)
        sizes = labels.bincount(minlength=classes).tolist()
        median = distances.new_full((len(distances), classes), math.nan)
        spread = median.clone()
        for label, part in enumerate(distances[:, order].split(sizes, dim=1)):
            if sizes[label] >= MIN_CLASS_ROWS:
                middle = part.nanmedian(1, keepdim=True).values
                enough = part.isfinite().sum(1) >= MIN_CLASS_ROWS
                median[:, label] = middle[:, 0].where(enough, math.nan)
                spread[:, label] = (part - middle).abs().nanmedian(1).values
        known = median.isfinite() & (distances.isfinite().sum(1, keepdim=True) >= MIN_ROWS)
        median = median.where(known, distances.nanmedian(1, keepdim=True).values)
        levels = distances - median[:, labels]
        pooled = levels.abs().nanmedian(1, keepdim=True).values
        spread = (spread.fmax(pooled) * MAD_TO_DEVIATION).clamp(min=_MIN_SPREAD)
        scores = levels / spread[:, labels]
        bar = _bar(scores, labels, classes)
        if tails and len(labels) < FEW_ROWS:
            # The other classes have too few rows to show what an honest tail looks like.
            bar = bar.fmax(scores.nanquantile(1 - _FEW_FAILURES, dim=1, keepdim=True))
        return cls(median, spread, known, bar)

    def excess(self, levels: Tensor, labels: Tensor) -> Tensor:
        """Above 0 where a block fails in training."""
        return levels - by_row(self._limits(), labels)

    def suits_no_class(self, distances: Tensor) -> Tensor:
        """From distances to every class, parties x rows x classes.

        A block that suits another class than its own is an odd label. Rejecting those would teach
        the model that the region belongs to one class, and it would push the region ever further.
        """
        return ~(distances <= (self.median + self._limits()).unsqueeze(1)).any(2)

    def _limits(self) -> Tensor:
        return (self.bar * self.spread).clamp(min=NEAREST_FAILURE).where(self.known, math.nan)

    def levels(self, distances: Tensor, labels: Tensor) -> Tensor:
        """The logarithm of how many times further out than usual each block is."""
        return distances - by_row(self.median, labels)


def by_row(by_class: Tensor, labels: Tensor) -> Tensor:
    """As `by_class[:, labels]`, in a quarter of the time."""
    return by_class.gather(1, labels.expand(len(by_class), -1))


def _bar(scores: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A backdoor's blocks sit in one class, so a tail that the others have too is just data."""
    members = torch.nn.functional.one_hot(labels, classes).to(scores.dtype)
    worst = ((scores > FAILING_SCORE).to(scores.dtype) @ members).argmax(1, keepdim=True)
    others = scores.where(labels != worst, math.nan)
    tail = others.nanquantile(1 - _HONEST_TAIL, dim=1, keepdim=True)
    return (tail + 0.5).nan_to_num(0).clamp(min=FAILING_SCORE)


def weigh(levels: Tensor, spread: Tensor, bar: Tensor | float) -> Tensor:
    """Weights that bound each block's pull on a fit, and are 0 for one that fails by far."""
    weights = (-2 * (levels - _FULL_WEIGHT_SCORE * spread).clamp(min=0)).exp()
    hopeless = levels > (bar * spread).clamp(min=_FURTHEST_FITTED)
    return weights.masked_fill(hopeless, 0).nan_to_num(1)


def weigh_unlabelled(distances: Tensor) -> Tensor:
    """Weights for a first fit, from any rough distance."""
    levels = distances - distances.nanmedian(1, keepdim=True).values
    spread = levels.abs().nanmedian(1, keepdim=True).values * MAD_TO_DEVIATION
    return weigh(levels, spread.clamp(min=_MIN_SPREAD), FAILING_SCORE)


def from_median(blocks: Tensor, usable: Tensor) -> Tensor:
    """The log distance from the coordinate median, which needs no fit."""
    known = blocks.where(usable.unsqueeze(2), math.nan)
    lengths: Tensor = (known - known.nanmedian(1, keepdim=True).values).norm(dim=2)
    return (lengths + 1e-9).log()


def _tied(blocks: Tensor, usable: Tensor) -> Tensor:
    """Parties x 1: whether half of the blocks lie in a speck of the space that the rest take up."""
    shares = blocks.new_tensor([0.5, 1 - _HONEST_TAIL])
    part = slice(None, None, 1 + blocks.shape[1] // _TIE_ROWS)
    usual, far = from_median(blocks[:, part], usable[:, part]).nanquantile(shares, 1, True)
    return torch.gt(far - usual, _SPECK)


@dataclass(frozen=True)
class Reference:
    gaussians: Gaussians
    screen: Scale
    cross: Scale

    @classmethod
    def fit(
        cls,
        blocks: Tensor,
        labels: Tensor,
        usable: Tensor,
        weights: Tensor,
        classes: int,
        ridge: float,
        rounds: int,
        tails: bool = False,
    ) -> tuple[Self, Tensor]:
        """Fit and reweigh `rounds` times, starting from `weights`. Also returns the last ones.

        `tails` spares honest long tails, as job format 2 does. A party most of whose blocks are
        alike is then fitted to all of them: trimmed, the fit would shrink to that one block.
        """
        tied = _tied(blocks, usable) if tails else None
        for _ in range(rounds):
            if tied is not None:
                weights = weights.masked_fill(tied, 1)
            gaussians = Gaussians.fit(blocks, labels, weights * usable, classes, ridge)
            points = gaussians.whitened(blocks)
            distances = gaussians.from_class(points, labels).where(usable, math.nan)
            screen = Scale.fit(distances, labels, classes, tails)
            weights = weigh(screen.levels(distances, labels), screen.spread[:, labels], screen.bar)
        residuals = gaussians.from_witnesses(blocks)
        residuals = residuals.where(witnessed(usable & (weights > 0)), math.nan)
        return cls(gaussians, screen, Scale.fit(residuals, labels, classes, tails)), weights

    def state(self) -> State:
        return {name: dict(vars(part)) for name, part in vars(self).items()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(
            Gaussians(**state["gaussians"]), Scale(**state["screen"]), Scale(**state["cross"])
        )


def worst_only(excess: Tensor) -> Tensor:
    """The party with the largest positive excess in each row: one bad block spoils every
    residual that it is a witness for."""
    excess = excess.nan_to_num(-math.inf)
    parties = torch.arange(len(excess), device=excess.device)[:, None]
    return (excess > 0) & (parties == excess.max(0).indices)
