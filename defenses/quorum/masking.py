"""Party dropout, and even masking so that a party's absence says nothing about the class."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core.storage import State
from securesplit.defenses.base import Setup

# The chances that a row has 0, 1 or 2 parties hidden.
_DROPOUT = (0.5, 0.3, 0.2)
_MEMORY_ROWS = 4096
# Rejection rates are shrunk toward 0 by this many rows, so that a rare class cannot swing them.
_PRIOR_ROWS = 30
_MOST_HIDDEN = 0.9


def dropout(keep: Tensor, random: np.random.Generator) -> Tensor:
    """Hide 0, 1 or 2 kept blocks in each row (rows x parties), but never the last one."""
    lots = random.random(len(keep))
    return hide_some(keep, (lots > np.cumsum(_DROPOUT[:-1])[:, None]).sum(0), random)


def hide_some(keep: Tensor, counts: NDArray[np.int64] | int, random: np.random.Generator) -> Tensor:
    """In NumPy, where the draws are made, and where masks this narrow take less time."""
    kept, rows = keep.cpu().numpy(), np.arange(len(keep))
    draws = np.where(kept, random.random(kept.shape, dtype=np.float32), 2)
    counts = np.minimum(counts, kept.T.copy().sum(0) - 1)
    hidden = np.zeros_like(kept)
    for taken in range(len(_DROPOUT) - 1):
        lowest = draws.argmin(1)
        hidden[rows, lowest] |= counts > taken
        draws[rows, lowest] = 2
    return torch.from_numpy(hidden).to(keep.device)


class EvenMasking:
    """Tracks each party's rejection rate by class, and tops the other classes up to the worst."""

    def __init__(self, setup: Setup) -> None:
        shape = (2, len(setup.classes), len(setup.parties))
        self._counts = torch.zeros(shape, device=setup.device)

    def hide(
        self, present: Tensor, keep: Tensor, labels: Tensor, random: np.random.Generator
    ) -> Tensor:
        members = self._counts.new_zeros(self._counts.shape[1], len(labels))
        members.scatter_(0, labels[None], 1)
        self._counts *= max(0, 1 - len(labels) / _MEMORY_ROWS)
        self._counts += members @ torch.stack([present & ~keep, present]).float()
        draws = torch.from_numpy(random.random(keep.shape, dtype=np.float32)).to(keep.device)
        if not self._counts[0].any():
            return torch.zeros_like(keep)
        rates = self._counts[0] / (self._counts[1] + _PRIOR_ROWS)
        extra = (rates.amax(0).clamp(max=_MOST_HIDDEN) - rates) / (1 - rates)
        hidden = keep & (draws < extra.index_select(0, labels))
        return hidden & (keep & ~hidden).any(1, keepdim=True)

    def state(self) -> State:
        return {"counts": self._counts.clone()}

    def load_state(self, state: State) -> None:
        self._counts = state["counts"].clone()
