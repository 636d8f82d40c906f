"""Training a split network: the one loop behind both transports."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core.models.networks import copy_of_weights, start_at_prior
from securesplit.core.models.own import backward, learning, optimizer_for
from securesplit.core.models.threads import one_thread
from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.defenses import Batch
from securesplit.defenses.chain import Inspection
from securesplit.proto.messages import KeepBest, UseBest, is_tame
from securesplit.server.model import ServerModel
from securesplit.server.records.audit import Audit
from securesplit.server.training.trainer import epoch_order
from securesplit.server.vertical.fetcher import BatchFetcher
from securesplit.server.vertical.trainer import VerticalTrainer

# Rows times the top's weights.
_FEW_PRODUCTS = 2**24


class NetworkTrainer(VerticalTrainer):
    def __init__(self, model: ServerModel, fetcher: BatchFetcher, audit: Audit) -> None:
        self._batch_size: int = model.design.batch_size
        steps_an_epoch = math.ceil(len(fetcher.cohort.train) / self._batch_size)
        super().__init__(model, fetcher, audit, model.job.train, steps_an_epoch)
        self._optimizer = optimizer_for(model.top, self._settings.learning_rate)
        self._small = (
            self._batch_size * sum(map(torch.numel, model.top.parameters())) <= _FEW_PRODUCTS
        )
        self._best: dict[str, Tensor] | None = None
        self._order = (-1, np.empty(0, np.int64))
        self._unsettled: tuple[Batch, Inspection] | None = None
        labels = fetcher.cohort.shared.labels[: len(fetcher.cohort.train)]
        if not model.job.model.own_top:
            start_at_prior(model.top.head, labels.bincount(minlength=len(model.strata)))

    def take_step(self) -> dict[str, str]:
        """Nothing changes unless every embedding arrives. Returns the parties to exclude."""
        with self.timed("parties"):
            received = self.fetcher.for_training(
                self._rows(), self.step, self.epoch, self._resting(), self._settle
            )
        with self.timed("defense"), torch.no_grad():
            seen = self.chain.inspect(received)
        with self.timed("model"), one_thread(self._small):
            gradients = self._learn(seen)
        with self.timed("defense"), torch.no_grad():
            gradients = self.chain.outgoing(seen.batch, gradients)
        if not is_tame(gradients.cpu().numpy()):
            raise self.diverged()
        self.fetcher.pool.return_gradients(gradients, received.present)
        self._unsettled = received, seen
        if seen.excluded:
            # The log gives the evidence before the exclusion.
            self._settle()
        self.advance()
        return seen.excluded

    @one_thread()
    def _settle(self) -> None:
        """The part of the last step that its gradients did not wait for. It runs while the parties
        compute the next, perhaps on the same cores, or else before anything reads the model."""
        step, self._unsettled = self._unsettled, None
        if step is None:
            return
        received, seen = step
        if seen.batch.present.any():
            with self.timed("model"):
                self._optimizer.step()
        with self.timed("defense"), torch.no_grad():
            self.chain.settle()
        self._record(received, seen)

    def end(self) -> None:
        if self._best is not None:
            self.model.top.load_state_dict(self._best)
            self.fetcher.pool.tell_all(UseBest())
        super().end()

    def _rows(self) -> NDArray[np.int64]:
        if self._order[0] != self.epoch:
            count = len(self.fetcher.cohort.train)
            self._order = (self.epoch, epoch_order(self.model.design.seed, self.epoch, count))
        start = self.step % self._steps_an_epoch * self._batch_size
        return self._order[1][start : start + self._batch_size]

    def _resting(self) -> NDArray[np.int64]:
        parties = len(self.model.parties)
        asked = max(1, round(self._settings.participation * parties))
        if asked == parties:
            return np.empty(0, np.int64)
        random = generator(self.model.design.seed, "resting", self.step)
        return random.permutation(parties)[asked:]

    def _learn(self, seen: Inspection) -> Tensor:
        batch, top = seen.batch, self.model.top
        assert batch.rows is not None
        counted = batch.present.any(1)
        if not counted.any():
            return torch.zeros_like(batch.blocks)
        blocks = batch.blocks.requires_grad_()
        with learning(top, self.step):
            logits = top(blocks, seen.visible, batch.own)
            amounts = top.amounts(blocks, seen.visible, batch.own)
        targets = self.fetcher.cohort.shared.take(batch.rows)
        loss = targets.loss(logits, amounts, counted)
        total = sum(self.chain.penalties(batch, top, logits), loss)
        if not total.isfinite():
            raise self.diverged()
        backward(top, total)
        self.losses.append(loss.item())
        gradients, blocks.grad = blocks.grad, None
        blocks.requires_grad_(False)
        assert gradients is not None
        return gradients

    def _validate(self) -> None:
        self._settle()
        batch, left_out = self._vetted()
        assert batch.rows is not None
        inputs, top = (batch.blocks, batch.present, batch.own), self.model.top
        with self.timed("model"), torch.no_grad():
            logits, amounts = top(*inputs), top.amounts(*inputs)
        loss = self.fetcher.cohort.shared.take(batch.rows).loss(logits, amounts).item()
        accuracy = (logits.argmax(1) == batch.labels).float().mean().item()
        if self.record_epoch(loss, accuracy, left_out):
            self._best = copy_of_weights(self.model.top)
            self.fetcher.pool.tell_all(KeepBest())
            for defense in self.chain.defenses:
                defense.keep_best()

    def state(self) -> State:
        self._settle()
        if not all(weights.isfinite().all() for weights in self.model.top.parameters()):
            raise self.diverged()
        return super().state() | {"optimizer": self._optimizer.state(), "best": self._best}

    def load_state(self, state: State) -> None:
        self._optimizer.load_state(state["optimizer"])
        self._best = state["best"]
        super().load_state(state)
