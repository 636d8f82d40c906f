"""Fetches the parties' blocks of some rows, and joins them with the labels."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.defenses import Batch
from securesplit.server.parties.pool import PartyLost, PartyPool
from securesplit.server.parties.reasons import fetch_columns
from securesplit.server.records.scores import StoredScores
from securesplit.server.vertical.cohort import Cohort, Rows


@dataclass
class BatchFetcher:
    """A network's batches carry the shared labels, since its defenses shape its gradients."""

    cohort: Cohort
    pool: PartyPool
    job: Job
    record: StoredScores | None = None

    def patience(self, rows: int) -> float:
        return rows * self.pool.width / limits.SCORES_A_STEP if self.job.scores else 1

    def for_training(
        self, rows: Rows, step: int, epoch: int, resting: Rows, meanwhile: Callable[[], None]
    ) -> Batch:
        """The parties at the indices in `resting` are not asked. `meanwhile` runs while the
        others compute."""
        positions = self.cohort.positions.take(rows, 0)
        positions[:, resting] = -1
        sent = self.pool.embed(
            positions, True, step, epoch, self.job.train.wire_bits, meanwhile=meanwhile
        )
        return self._batch(rows, *sent, step, epoch)

    def for_evaluation(
        self,
        rows: Rows,
        step: int,
        epoch: int,
        exact: bool = True,
        training: bool = False,
        named: list[NDArray[Any]] | None = None,
    ) -> Batch:
        """The columns that the parties name for each piece of rows are added to `named`."""
        bits, size = 0 if exact else self.job.train.wire_bits, limits.EVALUATION_ROWS
        if self.job.scores:
            size = limits.BLOCK_BYTES // (4 * self.pool.width * limits.NAMED_COLUMNS)
        parts = []
        for some in np.split(rows, range(size, len(rows), size)):
            positions, patience = self.cohort.positions[some], self.patience(len(some))
            parts.append(self.pool.embed(positions, training, step, epoch, bits, patience))
            if self.record:
                self.record.note(some, *parts[-1])
                if named is not None:
                    named.append(fetch_columns(self.pool, parts[-1][1], patience))
                    self.record.note_columns(some, named[-1])
        blocks, present = (torch.cat(column) for column in zip(*parts, strict=True))
        return self._batch(rows, blocks, present, step, epoch)

    def _batch(self, rows: Rows, blocks: Tensor, present: Tensor, step: int, epoch: int) -> Batch:
        if not self.pool.links:
            raise PartyLost
        cohort, device = self.cohort, self.cohort.own.device
        index = torch.from_numpy(rows).to(device)
        labels, noisy = cohort.shared.labels[index], None
        if self.job.scores and self.job.epsilon:
            labels, noisy = cohort.true.labels[index], labels
        joined = (blocks.to(device), present.to(device), cohort.own[index])
        return Batch(*joined, index, labels, step, epoch, noisy=noisy)
