"""What training has in common in every mode: steps, epochs, early stopping and their record."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core.config.job import TrainConfig
from securesplit.core.errors import Diverged, InputError
from securesplit.core.progress import report_progress
from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.defenses import Batch
from securesplit.defenses.chain import Chain, Inspection
from securesplit.server import metrics
from securesplit.server.records.audit import Audit
from securesplit.server.records.rejections import RejectionHistory


class NoCohort(InputError):
    """The parties' ids leave nothing to train on. The message may be sent to them."""

    explanation = ""
    """For the operator alone, since it tells of each side's ids."""

    @property
    def for_parties(self) -> str:
        return super().__str__()

    def __str__(self) -> str:
        return f"{self.for_parties}\n{self.explanation}".strip()


class NoRows(NoCohort):
    """One party has nothing to train on, and the others could go on without it."""

    def __init__(self, party: str, message: str) -> None:
        super().__init__(message)
        self.party = party


def default_batch_size(train_rows: int) -> int:
    """About 80 steps an epoch: enough to learn from a small table, few waits on a large one."""
    return min(max(train_rows // 80, 32), 5000)


def epoch_order(seed: int, epoch: int, rows: int) -> NDArray[np.int64]:
    return generator(seed, "order", epoch).permutation(rows)


def best_epochs(losses: Sequence[float]) -> int:
    """Early stopping keeps the epochs up to the first with the lowest validation loss."""
    return 1 + int(np.argmin(np.nan_to_num(losses, nan=math.inf)))


class BaseTrainer(ABC):
    """A step at a time, so that it can be saved between any two."""

    saves_at_end = False
    """Whether its last step costs too much to be taken again."""

    def __init__(
        self, settings: TrainConfig, steps_an_epoch: int, audit: Audit, chain: Chain
    ) -> None:
        self.step = 0
        self.history: list[dict[str, Any]] = []
        self.losses: list[float] = []
        self.blocks: Counter[str] = Counter()
        self.unassessed: Counter[str] = Counter()
        self.seconds: dict[str, float] = dict.fromkeys(("parties", "defense", "model"), 0.0)
        self.audit, self.chain = audit, chain
        self.rejections = RejectionHistory(chain.setup)
        self._settings = settings
        self._steps_an_epoch = steps_an_epoch

    @abstractmethod
    def take_step(self) -> dict[str, str]:
        """Returns the parties to exclude, each with the defense that says so."""

    @abstractmethod
    def _validate(self) -> None:
        """Ends in `record_epoch`."""

    def note_return(self, member: str) -> None:  # noqa: B027
        """It has come back at an older checkpoint of its own, while the others went on."""

    @property
    def epoch(self) -> int:
        return self.step // self._steps_an_epoch

    @property
    def epochs_kept(self) -> int:
        """How many epochs are in the weights that training ends with."""
        if self._settings.epochs:
            return len(self.history)
        return best_epochs([entry["validation_loss"] for entry in self.history])

    def is_done(self) -> bool:
        """Validates first, if an epoch has just ended."""
        if self.epoch > len(self.history):
            self._validate()
        settings = self._settings
        if self.epoch >= (settings.epochs or settings.max_epochs):
            return True
        return bool(self.history) and len(self.history) - self.epochs_kept >= settings.patience

    @contextlib.contextmanager
    def timed(self, stage: str) -> Iterator[None]:
        """The time of a stage within this one counts for the inner stage alone."""
        began = time.perf_counter() - sum(self.seconds.values())
        yield
        elapsed = max(time.perf_counter() - sum(self.seconds.values()) - began, 0)
        self.seconds[stage] += elapsed
        metrics.STAGE_SECONDS.labels(stage).inc(elapsed)

    def diverged(self) -> Diverged:
        return Diverged(
            f"The loss stopped being finite at step {self.step}. Lower train.learning_rate, which "
            f"is {self._settings.learning_rate:g}."
        )

    def record_epoch(self, loss: float, accuracy: float | None, left_out: list[str]) -> bool:
        """Whether early stopping is to keep this epoch's weights."""
        if not math.isfinite(loss):
            raise self.diverged()
        entry = {
            "train_loss": float(np.mean(self.losses or [0])),
            "validation_loss": loss,
            "validation_accuracy": accuracy,
        }
        self.audit.record("epoch", epoch=len(self.history), left_out=left_out, **entry)
        self.history.append(entry)
        self.rejections.note_epoch()
        self.losses = []
        return not self._settings.epochs and self.epochs_kept == len(self.history)

    def record_step(
        self,
        received: Batch,
        seen: Inspection,
        grouped: Callable[[Tensor], list[dict[str, Any]]],
    ) -> None:
        """`grouped` turns a mask of rejected blocks into the audit log's parties and rows."""
        counts = self.rejections.note_step(received, seen.batch.present)
        by_class, rejected = counts[0].sum(1).tolist(), counts[1].sum(0).tolist()
        self.blocks.update(received=sum(by_class), rejected=sum(rejected))
        self.unassessed.update(seen.skipped.keys())
        metrics.STEPS.inc()
        for party, count in zip(self.chain.setup.parties, rejected, strict=True):
            metrics.REJECTED.labels(party).inc(count)
        self.audit.record(
            "step",
            step=received.step,
            epoch=received.epoch,
            blocks_by_class=[sum(by_class)] if received.labels is None else by_class,
            rejected={name: grouped(mask) for name, mask in seen.rejected.items()},
            **({"not_assessed": seen.skipped} if seen.skipped else {}),
        )
        for event in seen.events:
            self.audit.record(**{"step": received.step, **event})

    def advance(self) -> None:
        self.step += 1
        settings = self._settings
        # Under early stopping the end is known only as far as the present patience reaches.
        kept = self.epochs_kept if self.history else 1
        epochs = settings.epochs or min(kept + settings.patience, settings.max_epochs)
        note = f"epoch {len(self.history) + 1}"
        if self.history and self.history[-1]["validation_accuracy"] is not None:
            note += f", validation accuracy {self.history[-1]['validation_accuracy']:.3f}"
        if self.step < (total := epochs * self._steps_an_epoch):
            report_progress("Training", self.step, total, note)

    def report_end(self) -> None:
        report_progress("Training", self.step, self.step, f"{len(self.history)} epochs")

    def state(self) -> State:
        return {
            "step": self.step,
            "history": self.history,
            "losses": self.losses,
            "blocks": self.blocks,
            "unassessed": self.unassessed,
            "seconds": self.seconds,
            "chronicle": self.rejections.state(),
            "audit_length": self.audit.mark(),
        }

    def load_state(self, state: State) -> None:
        self.step, self.history, self.seconds = state["step"], state["history"], state["seconds"]
        self.losses = state["losses"]
        self.blocks, self.unassessed = Counter(state["blocks"]), Counter(state["unassessed"])
        if "chronicle" in state:
            self.rejections.load_state(state["chronicle"])
        self.audit.rewind(state["audit_length"])
