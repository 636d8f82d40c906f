"""The people a run is about: who they are, their labels, and where each party keeps them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import scipy
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch import Tensor

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.core.inputs.features import TableFeatures
from securesplit.core.inputs.tabular import TableEncoder, style_for
from securesplit.core.storage import State
from securesplit.core.tasks.labels import LabelTable
from securesplit.core.tasks.loss import Targets
from securesplit.core.tasks.privacy import noisy_labels, private_bins
from securesplit.core.tasks.targets import STRATA, edges_of
from securesplit.server.parties.overlap import PoorOverlap
from securesplit.server.training.trainer import NoCohort, NoRows
from securesplit.server.vertical.splits import split_rows

Rows = NDArray[np.int64]
ID_HINT = (
    "Ids are compared as text, so case, leading zeros and decimal points count, unless "
    "labels.normalize says otherwise."
)


class ChosenRows(BaseModel, arbitrary_types_allowed=True):
    label_rows: Tensor
    positions: Tensor
    """Rows x parties: each row's place in each catalog, or -1."""
    counts: dict[str, int]
    matched: dict[str, int]
    own: State
    replayed: tuple[str, ...] = ()
    """In a refit, the parties whose positions are those of their stored scores."""
    poor_overlaps: list[PoorOverlap] = []
    untimed: tuple[str, ...] = ()
    """The parties whose events count without a cut-off."""


def joined_rows(job: Job, labels: LabelTable, found: Mapping[str, Rows]) -> Rows:
    """The labelled rows that enough parties hold."""
    combine = np.all if job.join == "all" else np.any
    held = combine([places >= 0 for places in found.values()], axis=0)
    return np.flatnonzero(held & (labels.targets >= 0))


def choose_cohort(job: Job, labels: LabelTable, found: Mapping[str, Rows], seed: int) -> ChosenRows:
    """From each label row's position in each catalog, the run's rows in their splits."""
    nobody = np.full(len(labels.ids), -1)
    positions = np.stack([found.get(party, nobody) for party in job.party_names], axis=1)
    held = {party: (places >= 0) & (labels.targets >= 0) for party, places in found.items()}
    for party, holds in held.items():
        if not holds.any():
            raise NoRows(party, f"0 ids are shared between the labels and {party}. {ID_HINT}")
    if not len(matched := joined_rows(job, labels, found)):
        raise NoCohort(f"0 ids are shared by all parties at once. Set 'join: any'. {ID_HINT}")
    splits = split_rows(labels, matched, job.train, seed)
    for party, holds in held.items():
        if not holds[splits.train].any():
            raise NoRows(party, f"{party} holds none of the training rows. Take it out of the job.")
    rows = np.concatenate([splits.train, splits.validation, splits.test])
    assert job.labels
    return ChosenRows(
        label_rows=torch.from_numpy(rows),
        positions=torch.from_numpy(positions[rows]),
        counts={name: len(part) for name, part in vars(splits).items()},
        matched={party: int(holds.sum()) for party, holds in held.items()},
        own=TableEncoder.fit(
            labels.table, splits.train, job.labels.features, style_for(job.model.kind, job.format)
        ).state(),
    )


class Cohort:
    """Rows are numbered from 0: training rows, then validation rows, then test rows."""

    def __init__(
        self,
        chosen: ChosenRows,
        labels: LabelTable,
        epsilon: float | None,
        seed: int,
        device: torch.device,
    ) -> None:
        rows = chosen.label_rows.numpy()
        self.chosen, self.counts, self.table = chosen, chosen.counts, labels.table
        self.positions: Rows = chosen.positions.numpy()
        self.ids = [labels.ids[row] for row in rows]
        self.classes = labels.classes
        self.labelled = int((labels.targets >= 0).sum())
        ends = np.cumsum(list(self.counts.values()))
        self.train, self.validation, self.test = np.split(np.arange(len(rows)), ends[:-1])
        own = np.empty((len(labels.ids), 0), np.float32)
        if chosen.own["columns"]:
            own = TableFeatures(labels.table).encode({"table": chosen.own})
        self.own_inputs = own[rows]
        self.own = torch.from_numpy(self.own_inputs).to(device)
        """As the top takes them. A score model puts its own score here."""

        def tensors(*arrays: NDArray[Any] | None) -> Any:
            return (None if one is None else torch.from_numpy(one).to(device) for one in arrays)

        targets, amounts = labels.targets[rows], None
        self.strata, self.mean, self.spread = strata_count(labels, epsilon), 0.0, 1.0
        if labels.amounts is not None:
            amounts = labels.amounts[rows]
            # From the validation rows, so that no training row's amount shows in another's stratum.
            targets = edges_of(amounts[self.validation], self.strata).searchsorted(amounts)
            self.mean = float(amounts[self.train].mean())
            self.spread = float(amounts[self.train].std()) or 1.0
            amounts = (amounts - self.mean) / self.spread
        weights = None if labels.weights is None else labels.weights[rows]
        self.true = self.shared = Targets(*tensors(targets, amounts, weights))
        """`shared` is all that the parties' training may depend on."""
        if epsilon:
            noisy = noisy_labels(seed, self.ids, targets, self.strata, epsilon)
            scores = None if amounts is None else scipy.special.ndtri((noisy + 0.5) / self.strata)
            self.shared = Targets(*tensors(noisy, scores))

    @property
    def patience(self) -> float:
        """For a request that has a party go through its whole table."""
        return len(self.ids) / limits.ROWS_A_STEP


def strata_count(labels: LabelTable, epsilon: float | None) -> int:
    return len(labels.classes) or (private_bins(epsilon) if epsilon else STRATA)
