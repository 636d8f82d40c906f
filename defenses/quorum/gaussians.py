"""The two distances: a block from its class, and a block from what other parties' blocks predict.

Here tensors are parties x rows (x width), and a distance is a logarithm.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A fixed number of witnesses keeps the cross-check's cost linear in the parties.
WITNESSES = 3
_TINY = 1e-12


def witnesses(parties: int, device: torch.device) -> Tensor:
    """For each party, the parties that its block is checked against and then itself."""
    offsets = torch.arange(min(WITNESSES, parties - 1), -1, -1, device=device)
    return (torch.arange(parties, device=device)[:, None] + offsets) % parties


def witnessed(usable: Tensor) -> Tensor:
    """The blocks that can be cross-checked: they and all their witnesses are usable."""
    return usable[witnesses(len(usable), usable.device)].all(1) & (len(usable) > 1)


@dataclass(frozen=True)
class Gaussians:
    """For each party: class means that share a covariance, and a regression on its witnesses."""

    centre: Tensor
    whiten: Tensor
    means: Tensor
    """Whitened, parties x classes x width."""
    residual: Tensor
    """Maps the witnesses' blocks and the party's own to a whitened residual."""

    @classmethod
    def fit(
        cls, blocks: Tensor, labels: Tensor, weights: Tensor, classes: int, ridge: float
    ) -> Self:
        """`ridge` is a share of the party's mean variance. Blocks of weight 0 have no effect."""
        parties, _, width = blocks.shape
        total = weights.sum(1).clamp(min=_TINY)[:, None, None]
        centre = weights[:, None] @ blocks / total
        centred = blocks - centre
        members = torch.nn.functional.one_hot(labels, classes).T.to(blocks.dtype)
        counts = (weights @ members.T).unsqueeze(2)
        weighted = centred * weights.unsqueeze(2)
        means = members @ weighted / counts.clamp(min=_TINY)
        overall = (weighted.mT @ centred / total).double()
        between = ((means * counts).mT @ means / total).double()
        floor = ridge * overall.diagonal(dim1=1, dim2=2).mean(1) + _TINY
        floor = floor[:, None].expand(-1, width)
        whiten = whitener(overall - between, floor).to(blocks.dtype)

        group = witnesses(parties, blocks.device)
        if parties > WITNESSES + 1:
            joint = _joint_covariances(centred, weights, group)
        else:
            # Every group is of all the parties, and only its order differs.
            [first] = _joint_covariances(centred, weights, group[:1])
            joint = torch.stack([first.roll((n * width,) * 2, (0, 1)) for n in range(parties)])
        # With the party last, the last columns of the whitener give its regression residual.
        residual = whitener(joint.double(), floor[group].flatten(1))[:, :, -width:]
        return cls(centre, whiten, means @ whiten, residual.to(blocks.dtype).contiguous())

    def whitened(self, blocks: Tensor) -> Tensor:
        return (blocks - self.centre) @ self.whiten

    def from_class(self, points: Tensor, labels: Tensor) -> Tensor:
        """`points` are whitened blocks, here and in `from_every_class`."""
        return log_length(self.means.index_select(1, labels).sub_(points))

    def from_every_class(self, points: Tensor) -> Tensor:
        """Parties x rows x classes."""
        squares = points.square().sum(2, keepdim=True) + self.means.square().sum(2)[:, None]
        return (squares - 2 * points @ self.means.mT).clamp(min=0).log1p() / 2

    def from_witnesses(self, blocks: Tensor) -> Tensor:
        return log_length(self.residuals(blocks))

    def residuals(self, blocks: Tensor) -> Tensor:
        centred = blocks - self.centre
        parties, _, width = centred.shape
        *theirs, own = self.residual.split(width, dim=1)
        residuals: Tensor = centred @ own
        # Witness by witness, since joining them would copy every block four times.
        for offset, part in enumerate(reversed(theirs), 1):
            residuals[: parties - offset].baddbmm_(centred[offset:], part[: parties - offset])
            residuals[parties - offset :].baddbmm_(centred[:offset], part[parties - offset :])
        return residuals


def _joint_covariances(centred: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
    shared = weights[groups].amin(1)
    joined = centred.transpose(0, 1)[:, groups].flatten(2).transpose(0, 1)
    joined = joined * shared.sqrt().unsqueeze(2)
    return joined.mT @ joined / shared.sum(1).clamp(min=_TINY)[:, None, None]


def log_length(vectors: Tensor) -> Tensor:
    # The added 1 keeps a table's many identical blocks from making all others look far away.
    lengths: Tensor = vectors.norm(dim=2)
    return lengths.square().log1p() / 2


def whitener(covariance: Tensor, floor: Tensor) -> Tensor:
    # Rounding in float32 sums can leave a variance slightly negative; this outweighs it.
    rounding = 1e-5 * covariance.diagonal(dim1=1, dim2=2).abs().amax(1, keepdim=True)
    lower = torch.linalg.cholesky(covariance + torch.diag_embed(floor + rounding))
    identity = torch.eye(lower.shape[1], dtype=lower.dtype, device=lower.device)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.mT
