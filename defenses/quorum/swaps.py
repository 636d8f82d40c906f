"""An ordinary block that has become what may be another row's ordinary block.

That is what poisoned inputs look like. The party's own network makes their blocks, so no distance
from a class shows them. But training moves all of a party's blocks by nearly one linear map, and
strays from it in few directions. A swap strays in all, and ends no nearer to its own row's earlier
block than to other rows'. Tensors are parties x rows (x width), and blocks are whitened.
"""

import torch
from torch import Tensor

from securesplit.defenses.quorum import history, reference
from securesplit.defenses.quorum.gaussians import whitener

_RIDGE = 0.05
# In robust deviations.
_LONE_SCORE = 2.5
_RIVAL_ROWS = 64
# The share of other rows whose earlier blocks would explain a block better than its own does: half
# for a swap, and seldom any for an honest tail.
_REJECTED_RIVALS, _CONTRADICTING_RIVALS = 0.05, 0.25


def swap_leaps(
    points: Tensor,
    moves: Tensor,
    steady: Tensor,
    compared: Tensor,
    doubted: Tensor,
    swapped: Tensor,
    usual: Tensor,
) -> Tensor:
    """For a swap, its error over the median one, which counts as a leap; for any other block, 0.

    The result is for the rows at the indices in `doubted`, as are the last two arguments: the
    blocks that may be `swapped`, and the `usual` distance from their class, as a logarithm.
    """
    none = torch.zeros_like(usual)
    # The map and the covariance suit their own rows better than others, the more so the fewer.
    trust = (1 - 2 * points.shape[2] / steady.sum(1, keepdim=True)).clamp(min=0)
    if not (swapped := swapped & (trust > 0)).any():
        return none

    # The tests go from cheap to dear, since honest blocks seldom get past the first few.
    errors = moves - history.expected_moves(points - moves, moves, steady)
    theirs = errors.index_select(1, doubted)
    if not (swapped := swapped & (theirs.norm(dim=2) > usual.exp())).any():
        return none

    whiten = _whitener_of(errors, steady)
    lengths = (theirs @ whiten).norm(dim=2)
    # A batch is in random order, so its first rows are a sample.
    expected = points[:, :_RIVAL_ROWS] - errors[:, :_RIVAL_ROWS]
    gaps = torch.cdist(points.index_select(1, doubted) @ whiten, expected @ whiten)
    known = compared[:, None, :_RIVAL_ROWS]
    rivals = (known & (gaps < lengths.unsqueeze(2))).sum(2) / known.sum(2)
    if not (swapped := swapped & (rivals > _REJECTED_RIVALS)).any():
        return none

    leaps = trust * lengths / (history.median((errors @ whiten).norm(dim=2), compared) + 1e-6)
    if not (swapped := swapped & (leaps > history.REJECTED_LEAP)).any():
        return none

    # Rows that share a rare value stray together, which a covariance of all the errors explains.
    lone = (errors @ _whitener_of(errors, compared)).norm(dim=2).log()
    lone -= history.median(lone, compared)
    spread = reference.MAD_TO_DEVIATION * history.median(lone.abs(), compared)
    swapped &= lone.index_select(1, doubted) > _LONE_SCORE * spread
    leaps = leaps.where(rivals > _CONTRADICTING_RIVALS, leaps.clamp(max=history.CONTRADICTING_LEAP))
    return torch.where(swapped, leaps, 0)


def _whitener_of(errors: Tensor, among: Tensor) -> Tensor:
    weights = among / among.sum(1, keepdim=True).clamp(min=1)
    covariance = ((errors.mT * weights.unsqueeze(1)) @ errors).double()
    variances = covariance.diagonal(dim1=1, dim2=2)
    floor = _RIDGE * variances.mean(1, keepdim=True) + 1e-12
    return whitener(covariance, floor.expand_as(variances)).float()
