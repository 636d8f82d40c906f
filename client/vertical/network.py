"""A party's bottom network."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from securesplit.client.own.bottom import own_bottom
from securesplit.client.privacy.attackers import standardised
from securesplit.client.vertical.hooked import HookSender
from securesplit.client.vertical.model import Block, GradientModel
from securesplit.core.inputs.patches import Patches
from securesplit.core.inputs.tabular import codes_in
from securesplit.core.models.networks import (
    bottom_model,
    choose_device,
    copy_of_weights,
    image_model,
)
from securesplit.core.models.own import load_weights, optimizer_for
from securesplit.core.scores.objective import Ints
from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.storage.state import load_state, save_state
from securesplit.proto.capabilities import PATCHES

_EARLIER = "party's earlier weights"
# Past so many epochs, or weights in all of them, only epochs that are a power of two are kept.
_KEPT_EPOCHS, _KEPT_WEIGHTS = 256, 16_000_000
# For an audit: rows times the weights of all epochs, and the width that those are projected to.
_AUDITED_PRODUCTS, _AUDITED_WIDTH = 2 * 10**10, 256


class NetworkModel(GradientModel):
    sender: HookSender

    @functools.cached_property
    def _inputs(self) -> Tensor:
        return torch.from_numpy(self.inputs).to(choose_device(self.device))

    @functools.cached_property
    def _bottom(self) -> nn.Module:
        """Built once, since a user's may be slow to build. `load_state` replaces its weights."""
        return self._first_weights().to(self._inputs.device)

    def _reset(self) -> None:
        self._optimizer = optimizer_for(self._bottom, self.design.learning_rate)
        self._best: dict[str, Tensor] | None = None
        self._rows_learnt = 0
        self.sender = HookSender(self, self._inputs, self._bottom, self._optimizer)

    def _follow_inputs(self) -> None:
        del self._inputs
        self.sender = HookSender(self, self._inputs, self._bottom, self._optimizer)

    def weights(self) -> dict[str, Any]:
        return self._bottom.state_dict()

    def _first_weights(self) -> nn.Module:
        if self.builder:
            parts = (self.features, self.design.preprocessing, self._inputs, self.design.embedding)
            return own_bottom(self.builder, *parts, self.design.seed)
        layers = (self.design.hidden, self.design.embedding, self.design.seed)
        architecture, canvas = self.design.architecture, self.features.canvas
        # A job has one architecture, which is for the parties that hold images.
        if not (architecture and canvas):
            codes = codes_in(self.design.preprocessing.get("table", {}))
            return bottom_model(self._inputs.shape[1], *layers, codes)
        if architecture == PATCHES:
            return nn.Sequential(self._patches, bottom_model(self._patches.outputs, *layers))
        return image_model(architecture, canvas, *layers)

    @functools.cached_property
    def _patches(self) -> Patches:
        assert self.features.canvas
        if len(self.design.train_rows):
            return self.features.patches(self.design.patches, self._inputs)
        # A finished model is asked for few of its rows.
        return Patches(self.features.canvas, self.design.patches, self._inputs.device)

    def learn(self, rows: Ints, gradient: Block) -> None:
        self.sender.backward(rows, gradient)
        self._optimizer.step()
        # Epochs are counted here, since the server could misstate them.
        epoch, into = divmod(self._rows_learnt + len(rows), len(self.design.train_rows))
        self._rows_learnt += len(rows)
        if into < len(rows) and "table" in self.design.preprocessing:
            self._keep_for_audit(epoch)

    def _keep_for_audit(self, epoch: int) -> None:
        """From these the blocks can be worked out again, so no person's need be stored."""
        if epoch <= min(_KEPT_EPOCHS, _KEPT_WEIGHTS / self._size) or epoch.bit_count() == 1:
            path = RunFolder(self.folder).epochs / f"{epoch}.safetensors"
            save_state(path, _EARLIER, {"weights": self.weights()})

    @property
    def _size(self) -> int:
        return max(sum(weights.numel() for weights in self._bottom.parameters()), 1)

    def _earlier(self) -> list[Path]:
        return sorted(RunFolder(self.folder).epochs.glob("[0-9]*.safetensors"))

    @torch.no_grad()
    def all_sent(self, rows: Ints) -> tuple[Any, str]:
        final = self._bottom(inputs := self._inputs[rows]).numpy()
        bottom, earlier = self._first_weights(), self._earlier()
        random, mixed = generator(self.design.seed, "projection"), np.zeros(1)
        width = min(self.design.embedding * (len(earlier) + 1), _AUDITED_WIDTH)
        for path in (None, *earlier):
            if path:
                bottom.load_state_dict(load_state(path, _EARLIER)["weights"])
            blocks = standardised(bottom(inputs).numpy())
            mixed = mixed + blocks @ random.normal(size=(blocks.shape[1], width))
        epochs = f"{len(earlier)} epochs" if earlier else "no epoch, since this run kept none"
        words = f"each row's blocks from the first weights, the final ones, and the end of {epochs}"
        return np.hstack([final, mixed]), words

    def audited_rows(self) -> int:
        return _AUDITED_PRODUCTS // (self._size * (len(self._earlier()) + 2))

    def is_finite(self) -> bool:
        return all(weights.isfinite().all() for weights in self._bottom.parameters())

    def keep_best(self) -> None:
        self._best = copy_of_weights(self._bottom)

    def use_best(self) -> None:
        if self._best is not None:
            self._bottom.load_state_dict(self._best)

    def state(self) -> State:
        return {
            "weights": self._bottom.state_dict(),
            "optimizer": self._optimizer.state(),
            "best": self._best,
            "rows_learnt": self._rows_learnt,
            "hook": self.sender.state(),
        }

    def load_state(self, state: State) -> None:
        self._reset()
        load_weights(self._bottom, state["weights"])
        self._best, self._rows_learnt = state.get("best"), state.get("rows_learnt", 0)
        if "optimizer" in state:
            self._optimizer.load_state(state["optimizer"])
        self.sender.load_state(state["hook"])
