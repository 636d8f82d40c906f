"""The top of a score model: a rising curve for each side's score, added up."""

from statistics import NormalDist

import numpy as np
import scipy
import torch
from torch import Tensor, nn

from securesplit.core.models.networks import TopModel
from securesplit.core.scores.objective import Floats, Objective, Sample

_SHARES = [NormalDist().cdf(score) for score in np.linspace(-3, 3, 10)]
_KNOTS = len(_SHARES) + 2
# The penalties, in nats, on a change of slope and on a slope, in units of the score's spread.
_BENDING, _STEEPNESS = 3.0, 0.02
# So that contributions keep the scores' order, which a backtest of them needs.
_LEAST_SLOPE = 0.01
_MOST_CELLS = 30_000_000


class AdditiveTop(TopModel):
    """The sides are the parties, and then the label holder, whose `own` is its score too.

    A contribution is 0 for the average row and for an absent party. Beyond its last knot a curve
    is flat, so no score, however large, counts for more than the largest honest one.
    """

    knots: Tensor
    values: Tensor
    baseline: Tensor

    def __init__(self, parties: int, objective: Objective) -> None:
        nn.Module.__init__(self)
        self.merge, self._objective = "mean", objective
        shape = (parties + 1, objective.outputs, _KNOTS)
        self.register_buffer("knots", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("values", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("baseline", torch.zeros(objective.outputs, dtype=torch.float64))

    def contributions(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor:
        """Rows x sides x outputs, in log-odds or in units of the amounts' spread."""
        scores, present = _sides(blocks, keep, own)
        scores = scores.permute(1, 2, 0).contiguous()
        left = (torch.searchsorted(self.knots, scores) - 1).clamp(0, _KNOTS - 2)
        (x0, x1), (y0, y1) = (
            (corners.gather(2, left), corners.gather(2, left + 1))
            for corners in (self.knots, self.values)
        )
        along = ((scores - x0) / (x1 - x0).clamp(min=1e-300)).clamp(0, 1)
        return torch.lerp(y0, y1, along).permute(2, 0, 1).where(present[:, :, None], 0)

    def forward(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor:
        return self.logits(self.contributions(blocks, keep, own).sum(1) + self.baseline)

    def logits(self, totals: Tensor) -> Tensor:
        """One for each class, as a network gives them; for regression, the amount."""
        two = self._objective.classes == 2
        return torch.cat([torch.zeros_like(totals), totals], -1) if two else totals

    def amounts(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor | None:
        return None if self._objective.classes else self.forward(blocks, keep, own)[:, 0]

    def fit(
        self,
        inputs: tuple[Tensor, Tensor, Tensor],
        targets: Floats,
        weights: Floats,
        cap: float | None,
    ) -> None:
        """`inputs` are as for `forward`, in random order. `cap` bounds a party's contribution."""
        most = max(_MOST_CELLS // self.knots.numel(), 1000)
        some = [part[:most] for part in inputs]
        scores, present = (part.cpu().numpy() for part in _sides(*some))
        targets, weights = targets[:most], weights[:most] / weights[:most].mean()
        start = self._objective.start(targets, weights)
        sample = Sample(self._objective, targets, weights, np.zeros(len(targets), int), start)
        knots = np.stack([_knots(scores[present[:, n], n]) for n in range(present.shape[1])])
        spread = (knots[..., -2:-1] - knots[..., 1:2]) / 6
        widths = np.diff(knots) / np.where(spread > 0, spread, 1)
        # How far along each stretch of its curve a score is: rows x sides x outputs x stretches.
        along = ((scores[..., None] - knots[..., :-1]) / np.diff(knots).clip(1e-100)).clip(0, 1)
        counted = (present * weights[:, None])[:, :, None, None]
        mean = (along * widths * counted).sum(0) / counted.sum(0).clip(1e-100)
        slopes = _slopes((along * widths - mean) * present[:, :, None, None], sample)
        values = np.pad((slopes * widths).cumsum(2), [(0, 0), (0, 0), (1, 0)])
        values = values - (slopes * mean).sum(2, keepdims=True)
        if cap is not None:
            # With a score for each class, the log-odds of two classes move by both of theirs.
            limit = cap / 2 if len(start) > 1 else cap
            values[:-1] = values[:-1].clip(-limit, limit)
        self.knots.copy_(torch.from_numpy(knots))
        self.values.copy_(torch.from_numpy(values))
        totals = self.contributions(*some).sum(1).cpu().numpy()
        self.baseline.copy_(torch.from_numpy(start + _intercept(totals, sample)))


def _sides(blocks: Tensor, keep: Tensor, own: Tensor) -> tuple[Tensor, Tensor]:
    has_own = keep.new_full((len(keep), 1), own.shape[1] > 0)
    own = own if own.shape[1] else torch.zeros_like(blocks[:, 0])
    return torch.cat([blocks, own[:, None]], 1).double().nan_to_num(), torch.cat([keep, has_own], 1)


def _knots(scores: Floats) -> Floats:
    """Outputs x knots. The ends are the extremes, unless those are wild."""
    if not len(scores):
        return np.zeros((scores.shape[1], _KNOTS))
    inner = np.quantile(scores, _SHARES, axis=0)
    reach = inner[-1] - inner[0]
    ends = scores.min(0).clip(inner[0] - reach), scores.max(0).clip(max=inner[-1] + reach)
    return np.vstack([ends[0], inner, ends[1]]).T


def _slopes(ramps: Floats, sample: Sample) -> Floats:
    """The slope of each stretch, all above 0. The intercepts follow them in the search."""
    rows, sides, outputs, stretches = ramps.shape
    ramps = np.concatenate(
        [ramps.transpose(2, 0, 1, 3).reshape(outputs, rows, -1), np.ones((outputs, rows, 1))], 2
    )
    curvature = sample.loss(np.zeros((rows, outputs)))[2]
    units = 1 / np.sqrt(np.einsum("orf,orf,ro->of", ramps, ramps, curvature) + 2 * _BENDING)

    def cost(scaled: Floats) -> tuple[float, Floats]:
        weights = scaled.reshape(units.shape) * units
        slopes = weights[:, :-1].reshape(outputs, sides, stretches)
        loss, gradient, _ = sample.loss((ramps @ weights[:, :, None])[:, :, 0].T)
        bends = np.diff(slopes)
        pull = _STEEPNESS * slopes - _BENDING * np.diff(np.pad(bends, [(0, 0), (0, 0), (1, 1)]))
        total = (np.ascontiguousarray(gradient.T)[:, None] @ ramps)[:, 0]
        total[:, :-1] += pull.reshape(outputs, -1)
        penalty = _BENDING * (bends**2).sum() + _STEEPNESS * (slopes**2).sum()
        return loss + penalty / 2, (total * units).ravel()

    bounds = ([(0, None)] * (sides * stretches) + [(-np.inf, None)]) * outputs
    found = scipy.optimize.minimize(
        cost, np.zeros(units.size), jac=True, bounds=bounds, options={"maxiter": 300}
    )
    slopes = (found.x.reshape(units.shape) * units)[:, :-1].reshape(outputs, sides, stretches)
    return np.asarray(slopes.transpose(1, 0, 2).clip(_LEAST_SLOPE))


def _intercept(totals: Floats, sample: Sample) -> Floats:
    """What keeps the answers right on average, whatever a cap has taken away."""

    def cost(shift: Floats) -> tuple[float, Floats]:
        loss, gradient, _ = sample.loss(totals + shift)
        return loss + _STEEPNESS * (shift**2).sum() / 2, gradient.sum(0) + _STEEPNESS * shift

    return np.asarray(
        scipy.optimize.minimize(cost, np.zeros(totals.shape[1]), jac=True, method="L-BFGS-B").x
    )
