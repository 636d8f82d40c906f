"""The metric `whitened`: rows are compared by angle, once the majority's spread is evened out.

Honest embeddings vary along few axes, which plain distances weigh most. A trigger mostly lies off
those axes, so whitening makes it long, and all rows that carry it point the same way.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from securesplit.defenses.securesplit.axes import principal_axes
from securesplit.defenses.shared.neighbours import near_centre

_AXES = 64
_ROWS_AN_AXIS = 8
# The first choice of the inner half is by plain distance, and may hold rows with a faint trigger.
_PASSES = 2
# Keeps rounding errors small where the rows span fewer axes than are evened out.
_LEAST_GAIN = 1e-3


@contextlib.contextmanager
def _one_thread() -> Iterator[None]:
    """MKL's threads spin through a QR, which takes a hundred times as long if a core is busy."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@dataclass(frozen=True)
class Whitening:
    centre: Tensor
    axes: Tensor
    """Columns x axes: those along which the inner half varies most."""
    gains: Tensor
    """Brings each axis down to the spread of the last. Directions off the axes stay as they are."""

    @classmethod
    def of_majority(cls, rows: Tensor, random: np.random.Generator) -> Self:
        """Fitted to the inner half of the rows, so that a minority cannot tilt it."""
        count = max(1, min(_AXES, rows.shape[1] // 2, len(rows) // _ROWS_AN_AXIS))
        centre = near_centre(rows)
        whitened = centred = rows - centre
        for _ in range(_PASSES):
            lengths = whitened.double().norm(dim=1)
            inner = centred[lengths.topk(len(rows) // 2, largest=False).indices.sort().values]
            with _one_thread():
                axes = principal_axes(inner, count, random)
            spreads = (inner @ axes).double().norm(dim=0)
            gains = (spreads.min() / spreads).nan_to_num(1).clamp(min=_LEAST_GAIN)
            found = cls(centre, axes, gains.to(rows))
            whitened = found.apply(rows)
        return found

    def apply(self, rows: Tensor) -> Tensor:
        centred = rows - self.centre.to(rows)
        axes, gains = self.axes.to(rows), self.gains.to(rows)
        return centred - (centred @ axes * (1 - gains)) @ axes.T

    def directions(self, rows: Tensor) -> Tensor:
        """Of length 1, so that the nearest row is the one at the smallest angle."""
        return torch.nn.functional.normalize(self.apply(rows), dim=1)
