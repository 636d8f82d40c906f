"""A user's PyTorch module, made to behave as the built-in networks do.

It is in evaluation mode except within `learning`. Its randomness is a function of a seed and a
step, and its buffers change only when the optimizer steps, so a step that is repeated repeats
exactly.
"""

import contextlib
import copy
import random
import threading
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from securesplit.core.config.model_names import Builder, bare, running
from securesplit.core.errors import InputError
from securesplit.core.models.optimizer import Adam
from securesplit.core.seeds import derive_seed
from securesplit.core.storage import State

# Outside training, so that a large module needs little more memory than for a step.
_ROWS_AT_ONCE = 256
# Modules draw from the process's generators, which its threads share.
_GENERATORS = threading.RLock()

Buffers = list[tuple[nn.Module, str, Tensor]]


class Front(Protocol):
    """Turns some rows of inputs into the batch that the user's module takes."""

    @property
    def outputs(self) -> Any: ...

    def __call__(self, inputs: Tensor) -> Any: ...


class OwnModule(nn.Module):
    def __init__(
        self, builder: Builder, sample: Tensor, outputs: int, seed: int, front: Front | None = None
    ) -> None:
        """`sample` is a few rows, which settle lazy layers and show a wrong shape at once."""
        super().__init__()
        self.name, self._outputs, self._seed, self.front = builder.name, outputs, seed, front
        self.step_seed: int | None = None
        self._pending: Buffers = []
        with self._running("as it was built", derive_seed(seed, "weights")):
            built = builder.build(front.outputs if front else sample.shape[1], outputs)
        self.module, self.optimizer = self._checked(built)
        self.module.eval()
        self.to(sample.device)
        with torch.no_grad():
            # As many rows as outputs would hide a transposed answer.
            self(sample[torch.arange(3 + (outputs == 3)) % len(sample)])
        self._require_storable()

    def _checked(self, built: Any) -> tuple[nn.Module, Any]:
        module, optimizer = built if isinstance(built, tuple) and len(built) == 2 else (built, None)
        if not isinstance(module, nn.Module) or not (
            optimizer is None or isinstance(optimizer, torch.optim.Optimizer)
        ):
            raise InputError(
                f"'{bare(self.name)}' returned a {type(built).__name__}. Return a "
                "torch.nn.Module, or a pair of one and its torch.optim.Optimizer."
            )
        if optimizer and not _stepped_by(optimizer) <= set(module.parameters()):
            raise InputError(
                f"The optimizer of '{bare(self.name)}' has parameters that are not its module's, "
                "which no checkpoint would hold. Make it from module.parameters()."
            )
        return module, optimizer

    def _require_storable(self) -> None:
        for key, value in self.module.state_dict().items():
            if not isinstance(value, Tensor) or value.is_complex() or value.layout != torch.strided:
                raise InputError(
                    f"The model '{bare(self.name)}' cannot be stored, since '{key}' in its "
                    "state_dict is no dense tensor of real numbers. Make it one."
                )

    def forward(self, inputs: Tensor) -> Tensor:
        if not len(inputs):
            return torch.zeros(0, self._outputs, device=inputs.device)
        if self.step_seed is None:
            # Copies, since the module may work in place.
            pieces = inputs.split(_ROWS_AT_ONCE)
            return torch.cat([self._call(some.clone(), 0, False) for some in pieces])
        before = self._buffers_now()
        copies = {id(buffer): buffer.detach().clone() for *_, buffer in before}
        _put([(holder, name, copies[id(buffer)]) for holder, name, buffer in before])
        try:
            # Batch norm has no statistics for a single row.
            return self._call(inputs, derive_seed(self._seed, self.step_seed), len(inputs) > 1)
        finally:
            self._pending = self._buffers_now()
            _put(before)

    def _call(self, inputs: Tensor, seed: int, training: bool) -> Tensor:
        with self._running("on a batch", seed, inputs.device):
            if self.module.training != training:
                self.module.train(training)
            batch = self.front(inputs) if self.front else inputs
            if isinstance(batch, Mapping):
                output = self.module(**batch)
            else:
                output = self.module(*batch) if isinstance(batch, tuple) else self.module(batch)
        wanted = (len(inputs), self._outputs)
        if not (
            isinstance(output, Tensor) and output.shape == wanted and output.is_floating_point()
        ):
            gave = f"a {type(output).__name__}"
            if isinstance(output, Tensor):
                gave = f"{output.dtype} of shape {tuple(output.shape)}"
            raise InputError(
                f"The model '{bare(self.name)}' gave {gave} for {len(inputs)} rows, and must give "
                f"floats of shape {wanted}: rows x outputs. End it in {self._outputs} outputs, the "
                "second argument of the function that builds it."
            )
        return output.float()

    def step(self, count: int) -> None:
        """Keep what the last training batch did to the buffers, and let its own optimizer step."""
        _put(self._pending)
        self._pending = []
        if self.optimizer:
            with self._running("in its optimizer", derive_seed(self._seed, "step", count)):
                self.optimizer.step()
                self.module.zero_grad()

    def _buffers_now(self) -> Buffers:
        return [
            (holder, name, buffer)
            for holder in self.module.modules()
            for name, buffer in holder._buffers.items()
            if buffer is not None
        ]

    @contextlib.contextmanager
    def _running(self, when: str, seed: int, device: torch.device | None = None) -> Iterator[None]:
        generators = [torch.default_generator]
        if device and device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index or 0])
        with _GENERATORS, running(self.name, when):
            states = [one.get_state() for one in generators]
            python_state, numpy_state = random.getstate(), np.random.get_state()
            for one in generators:
                one.manual_seed(seed % 2**63)
            random.seed(seed)
            np.random.seed(seed % 2**32)
            try:
                yield
            finally:
                for one, state in zip(generators, states, strict=True):
                    one.set_state(state)
                random.setstate(python_state)
                np.random.set_state(numpy_state)


def _put(buffers: Buffers) -> None:
    for holder, name, buffer in buffers:
        holder._buffers[name] = buffer


def _stepped_by(optimizer: Any) -> set[Tensor]:
    return {weights for group in optimizer.param_groups for weights in group["params"]}


def own_modules(model: nn.Module) -> list[OwnModule]:
    """A bottom is one itself, and a top has them as its children."""
    return [one for one in (model, *model.children()) if isinstance(one, OwnModule)]


@contextlib.contextmanager
def learning(model: nn.Module, step: int) -> Iterator[None]:
    """Around the forward pass of a training step. It does nothing to a built-in network."""
    for one in (own := own_modules(model)):
        one.step_seed, one._pending = step, []
    try:
        yield
    finally:
        for one in own:
            one.step_seed = None


def backward(model: nn.Module, loss: Tensor) -> None:
    own = own_modules(model)
    with running(own[0].name, "in its backward pass") if own else contextlib.nullcontext():
        loss.backward()


class _WithOwn(Adam):
    """Adam for the weights of every module that has brought no optimizer."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self._own = own_modules(model)
        taken = {w for one in self._own if one.optimizer for w in one.module.parameters()}
        rest = (w for w in model.parameters() if w.requires_grad and w not in taken)
        super().__init__(nn.ParameterList(rest), learning_rate)
        self._count = 0

    def step(self) -> None:
        self._count += 1
        for one in self._own:
            one.step(self._count)
        with running(self._own[0].name, "in Adam, which it has for want of its own optimizer"):
            super().step()

    def state(self) -> State:
        own = [one.optimizer and one.optimizer.state_dict() for one in self._own]
        return super().state() | {"own": own, "count": self._count}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self._count = state["count"]
        for one, saved in zip(self._own, state["own"], strict=True):
            if bool(one.optimizer) != bool(saved):
                raise _changed(one, "its optimizer has come or gone")
            if one.optimizer:
                with running(one.name, "to load its optimizer's state"):
                    one.optimizer.load_state_dict(copy.deepcopy(saved))


def optimizer_for(model: nn.Module, learning_rate: float) -> Adam:
    return (_WithOwn if own_modules(model) else Adam)(model, learning_rate)


def load_weights(model: nn.Module, weights: Mapping[str, Any]) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        if not (own := own_modules(model)):
            raise
        raise _changed(own[0], " ".join(str(error).split()[5:])[:300]) from error


def _changed(module: OwnModule, how: str) -> InputError:
    return InputError(
        f"The model '{bare(module.name)}' does not fit what was stored: {how}\nGive the code that "
        "it was trained with, or start a new run."
    )


def users_weights(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From an `OwnModule`'s state_dict, that of the module within."""
    return {
        key.removeprefix("module."): one
        for key, one in weights.items()
        if key.startswith("module.")
    }
