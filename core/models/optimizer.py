"""Adam, step for step as torch.optim has it.

torch.optim imports PyTorch's compiler, which doubles the start-up time of every process.
"""

import math

import torch
from torch import nn

from securesplit.core import limits
from securesplit.core.storage import State

_MEAN_DECAY, _SQUARE_DECAY, _EPSILON = 0.9, 0.999, 1e-8
# The root of 0, which every unused weight has, takes ten times as long. This one's is lost in
# rounding beside _EPSILON.
_LEAST_SQUARE = 1e-37


class Adam:
    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self.learning_rate = learning_rate
        self._weights = list(model.parameters())
        self._means = [torch.zeros_like(weights) for weights in self._weights]
        self._squares = [torch.zeros_like(weights) for weights in self._weights]
        self._steps = 0

    @torch.no_grad()
    def step(self) -> None:
        """Apply the accumulated gradients, and clear them."""
        self._steps += 1
        size = self.learning_rate / (1 - _MEAN_DECAY**self._steps)
        correction = math.sqrt(1 - _SQUARE_DECAY**self._steps)
        for weights, mean, square in zip(self._weights, self._means, self._squares, strict=True):
            if (gradient := weights.grad) is not None:
                mean.lerp_(gradient, 1 - _MEAN_DECAY)
                square.mul_(_SQUARE_DECAY).addcmul_(gradient, gradient, value=1 - _SQUARE_DECAY)
                root = square.clamp(min=_LEAST_SQUARE).sqrt_()
                weights.addcdiv_(mean, root.div_(correction).add_(_EPSILON), value=-size)
                weights.grad = None

    @torch.no_grad()
    def step_unless_wild(self) -> None:
        """For gradients that a peer's weights have shaped: one huge step would leave the moments
        so large that nothing is learned again."""
        gradients = [weights.grad for weights in self._weights if weights.grad is not None]
        if all(gradient.abs().max() <= limits.MAGNITUDE for gradient in gradients):
            self.step()
        for weights in self._weights:
            weights.grad = None

    def mean_squares(self) -> torch.Tensor:
        """Of each weight's gradient, up to a common factor: the diagonal Fisher information."""
        return torch.cat([one.flatten() for one in self._squares]).clamp(max=limits.MAGNITUDE)

    def state(self) -> State:
        return {"steps": self._steps, "moments": self._means + self._squares}

    def load_state(self, state: State) -> None:
        self._steps = state["steps"]
        for moment, saved in zip(self._means + self._squares, state["moments"], strict=True):
            moment.copy_(saved)
