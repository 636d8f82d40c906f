"""The one training loop, a step at a time, so that it can be saved between any two."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy

from securesplit.core.errors import Diverged
from securesplit.core.models import copy_of_weights
from securesplit.core.optimizer import Adam
from securesplit.core.progress import report_progress
from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.defenses import Batch
from securesplit.proto.messages import KeepBest, UseBest, is_tame
from securesplit.server import metrics
from securesplit.server.audit import Audit
from securesplit.server.chain import Inspection
from securesplit.server.cohort import Join
from securesplit.server.predictor import Predictor


def default_batch_size(train_rows: int) -> int:
    """About 80 steps an epoch: enough to learn from a small table, few waits on a large one."""
    return min(max(train_rows // 80, 32), 5000)


def epoch_order(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    return generator(seed, "order", epoch).permutation(rows)


class Trainer:
    def __init__(self, model: Predictor, join: Join, audit: Audit) -> None:
        self.model = model
        self.join = join
        self.step = 0
        self.history: list[dict[str, float]] = []
        self.blocks: Counter[str] = Counter()
        self.unassessed: Counter[str] = Counter()
        self.seconds: dict[str, float] = dict.fromkeys(("parties", "defense", "model"), 0.0)
        self.audit = audit
        self._settings = model.job.train
        self._batch_size: int = model.design["batch_size"]
        self._steps_an_epoch: int = math.ceil(len(join.cohort.train) / self._batch_size)
        self._optimizer = Adam(model.top, self._settings.learning_rate)
        self._best: dict[str, Tensor] | None = None
        self._losses: list[float] = []
        self._order = (-1, np.empty(0, np.int64))
        labels = join.cohort.labels[: len(join.cohort.train)]
        model.top.start_at_prior(labels.bincount(minlength=len(model.classes)))

    @property
    def epoch(self) -> int:
        return self.step // self._steps_an_epoch

    @property
    def epochs_kept(self) -> int:
        """How many epochs are in the weights that training ends with."""
        if self._settings.epochs:
            return len(self.history)
        return 1 + int(np.argmin([entry["validation_loss"] for entry in self.history]))

    def is_done(self) -> bool:
        """Validates first, if an epoch has just ended."""
        if self.epoch > len(self.history):
            self._validate()
        settings = self._settings
        if self.epoch >= (settings.epochs or settings.max_epochs):
            return True
        return bool(self.history) and len(self.history) - self.epochs_kept >= settings.patience

    def take_step(self) -> dict[str, str]:
        """Nothing changes unless every embedding arrives. Returns the parties to exclude."""
        with self.timed("parties"):
            received = self.join.for_training(self._rows(), self.step, self.epoch, self._resting())
        with self.timed("defense"), torch.no_grad():
            seen = self.model.chain.inspect(received)
        with self.timed("model"):
            gradients = self._learn(seen)
        with self.timed("defense"), torch.no_grad():
            gradients = self.model.chain.outgoing(seen.batch, gradients)
        if not is_tame(gradients.cpu().numpy()):
            raise self._diverged()
        self.join.panel.return_gradients(gradients, received.present)
        self._record(received, seen)
        self.step += 1
        self._report()
        return seen.excluded

    def use_best(self) -> None:
        if self._best is not None:
            self.model.top.load_state_dict(self._best)
            self.join.panel.tell_all(UseBest())
        report_progress("Training", self.step, self.step, f"{len(self.history)} epochs")

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        elapsed = time.perf_counter() - began
        self.seconds[stage] += elapsed
        metrics.STAGE_SECONDS.labels(stage).inc(elapsed)

    def _rows(self) -> NDArray[np.int64]:
        if self._order[0] != self.epoch:
            count = len(self.join.cohort.train)
            self._order = (self.epoch, epoch_order(self.model.design["seed"], self.epoch, count))
        start = self.step % self._steps_an_epoch * self._batch_size
        return self._order[1][start : start + self._batch_size]

    def _resting(self) -> NDArray[np.int64]:
        parties = len(self.model.parties)
        asked = max(1, round(self._settings.participation * parties))
        if asked == parties:
            return np.empty(0, np.int64)
        return generator(self.model.design["seed"], "resting", self.step).permutation(parties)[
            asked:
        ]

    def _learn(self, seen: Inspection) -> Tensor:
        batch, top = seen.batch, self.model.top
        assert batch.labels is not None
        counted = batch.present.any(1)
        if not counted.any():
            return torch.zeros_like(batch.blocks)
        blocks = batch.blocks.requires_grad_()
        logits = top(blocks, seen.visible, batch.own)
        loss = cross_entropy(logits[counted], batch.labels[counted])
        total = sum(self.model.chain.penalties(batch, top, logits), loss)
        if not total.isfinite():
            raise self._diverged()
        total.backward()
        self._optimizer.step()
        self._losses.append(loss.item())
        gradients, blocks.grad = blocks.grad, None
        blocks.requires_grad_(False)
        assert gradients is not None
        return gradients

    def _diverged(self) -> Diverged:
        return Diverged(
            f"The loss stopped being finite at step {self.step}. Lower train.learning_rate, which "
            f"is {self._settings.learning_rate:g}."
        )

    def _validate(self) -> None:
        with self.timed("parties"):
            sent = self.join.for_evaluation(self.join.cohort.validation, self.step, self.epoch)
        with self.timed("defense"):
            batch = self.model.chain.vet(sent, self.model.top)
        assert batch.labels is not None
        with self.timed("model"), torch.no_grad():
            logits = self.model.top(batch.blocks, batch.present, batch.own)
        entry = {
            "train_loss": float(np.mean(self._losses or [0])),
            "validation_loss": cross_entropy(logits, batch.labels).item(),
            "validation_accuracy": (logits.argmax(1) == batch.labels).float().mean().item(),
        }
        if not math.isfinite(entry["validation_loss"]):
            raise self._diverged()
        rejected = zip(self.model.parties, (sent.present & ~batch.present).any(0), strict=True)
        left_out = [party for party, flag in rejected if flag]
        self.audit.record("epoch", epoch=len(self.history), left_out=left_out, **entry)
        self.history.append(entry)
        self._losses = []
        if not self._settings.epochs and self.epochs_kept == len(self.history):
            self._best = copy_of_weights(self.model.top)
            self.join.panel.tell_all(KeepBest())
            for defense in self.model.chain.defenses:
                defense.keep_best()

    def _record(self, received: Batch, seen: Inspection) -> None:
        assert received.labels is not None and received.rows is not None
        parties = self.model.parties
        by_class = torch.zeros(len(self.model.classes), dtype=torch.int64, device=self.model.device)
        by_class.index_add_(0, received.labels, received.present.sum(1))
        rejected = (received.present & ~seen.batch.present).sum(0).tolist()
        self.blocks.update(received=int(by_class.sum()), rejected=sum(rejected))
        self.unassessed.update(seen.skipped.keys())
        metrics.STEPS.inc()
        for party, count in zip(parties, rejected, strict=True):
            metrics.REJECTED.labels(party).inc(count)
        rows = received.rows.cpu().numpy()
        self.audit.record(
            "step",
            step=self.step,
            epoch=self.epoch,
            blocks_by_class=by_class.tolist(),
            rejected={
                name: _grouped(mask.cpu().numpy(), rows, parties)
                for name, mask in seen.rejected.items()
            },
            **({"not_assessed": seen.skipped} if seen.skipped else {}),
        )
        for event in seen.events:
            self.audit.record(**{"step": self.step, **event})

    def _report(self) -> None:
        settings = self._settings
        # Under early stopping the end is known only as far as the present patience reaches.
        kept = self.epochs_kept if self.history else 1
        epochs = settings.epochs or min(kept + settings.patience, settings.max_epochs)
        note = f"epoch {len(self.history) + 1}"
        if self.history:
            note += f", validation accuracy {self.history[-1]['validation_accuracy']:.3f}"
        if self.step < (total := epochs * self._steps_an_epoch):
            report_progress("Training", self.step, total, note)

    def state(self) -> State:
        if not all(weights.isfinite().all() for weights in self.model.top.parameters()):
            raise self._diverged()
        return {
            "model": self.model.state(),
            "optimizer": self._optimizer.state(),
            "best": self._best,
            "step": self.step,
            "history": self.history,
            "losses": self._losses,
            "blocks": self.blocks,
            "unassessed": self.unassessed,
            "seconds": self.seconds,
            "audit_length": self.audit.mark(),
        }

    def load_state(self, state: State) -> None:
        self.model.load_state(state["model"])
        self._optimizer.load_state(state["optimizer"])
        self._best, self._losses = state["best"], state["losses"]
        self.step, self.history, self.seconds = state["step"], state["history"], state["seconds"]
        self.blocks, self.unassessed = Counter(state["blocks"]), Counter(state["unassessed"])
        self.audit.rewind(state["audit_length"])


def _grouped(
    mask: NDArray[np.bool_], rows: NDArray[np.int64], parties: tuple[str, ...]
) -> list[dict[str, Any]]:
    """Rows rejected whole are listed once for all parties, which keeps the log small."""
    whole = mask.all(1)
    groups = [(list(parties), whole)]
    groups += [([party], mask[:, index] & ~whole) for index, party in enumerate(parties)]
    return [{"parties": who, "rows": rows[which].tolist()} for who, which in groups if which.any()]
