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
        every = zip(self._weights, self._means, self._squares, strict=True)
        if not (due := [(one.grad, one, *rest) for one, *rest in every if one.grad is not None]):
            return
        gradients, weights, means, squares = map(list, zip(*due, strict=True))
        torch._foreach_lerp_(means, gradients, 1 - _MEAN_DECAY)
        torch._foreach_mul_(squares, _SQUARE_DECAY)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - _SQUARE_DECAY)
        roots = torch._foreach_clamp_min(squares, _LEAST_SQUARE)
        torch._foreach_sqrt_(roots)
        torch._foreach_div_(roots, correction)
        torch._foreach_add_(roots, _EPSILON)
        torch._foreach_addcdiv_(weights, means, roots, -size)
        for one in weights:
            one.grad = None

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
