"""How a vertical run begins and ends."""

import hashlib
import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.job import LABEL_HOLDER, Job
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.errors import InputError
from securesplit.core.models.networks import choose_device
from securesplit.core.tasks.privacy import stray_chance
from securesplit.proto.capabilities import PROOFS
from securesplit.proto.messages import Prove, Roster
from securesplit.server.model import ModelDesign, ServerModel
from securesplit.server.parties.faults import FaultTracker
from securesplit.server.parties.id_index import find_ids
from securesplit.server.parties.link import Link
from securesplit.server.parties.overlap import PoorOverlap, overlap_warnings, poor_overlaps
from securesplit.server.parties.pool import PartyPool
from securesplit.server.records.audit import Audit
from securesplit.server.records.rows import write_rows
from securesplit.server.training.manifest import RunManifest
from securesplit.server.training.trainer import NoCohort, default_batch_size
from securesplit.server.vertical.cohort import (
    ChosenRows,
    Cohort,
    Rows,
    choose_cohort,
    joined_rows,
    strata_count,
)
from securesplit.server.vertical.cutoffs import Found, send_cutoffs, untimed_warning, with_events
from securesplit.server.vertical.earlier import EarlierRun
from securesplit.server.vertical.evaluation import conclude
from securesplit.server.vertical.fetcher import BatchFetcher
from securesplit.server.vertical.labels import positive_class, read_labels, row_times, settled
from securesplit.server.vertical.network_trainer import NetworkTrainer
from securesplit.server.vertical.score_trainer import ScoreTrainer
from securesplit.server.vertical.splits import check_test_column
from securesplit.server.vertical.trainer import VerticalTrainer

log = logging.getLogger(__name__)


class VerticalMode:
    essential: tuple[str, ...] = ()

    def __init__(
        self, job: Job, run: Path, seed: int | None, earlier: EarlierRun | None = None
    ) -> None:
        assert job.labels
        self._run, self._device = run, choose_device("cpu" if job.scores else job.device)
        self._labels = labels = read_labels(job.labels)
        self._positive = positive_class(job.labels, labels)
        cached = job.labels.cache_for(LABEL_HOLDER)
        self._times = row_times(job.labels, labels.table, labels.targets >= 0)
        self.job = job = settled(job, labels)
        check_test_column(labels, job.train)
        times = "" if self._times is None else hashlib.sha256(self._times.tobytes()).hexdigest()
        self.manifest = RunManifest[ChosenRows].open(run, job, labels, seed, times)
        self._earlier, self._kept = earlier, earlier.kept(job) if earlier else ()
        if (begun := self.manifest.cohort) and begun.replayed != self._kept:
            fix = "`server --resume` with the same --refit" if begun.replayed else "no --refit"
            raise InputError(
                f"The run in {run} began as {'a' if begun.replayed else 'no'} refit. Continue it "
                f"with {fix}, or start again in another folder."
            )
        if earlier:
            earlier.require_alike(job, self.manifest)
            self.manifest.run_id, self.manifest.seed = (
                earlier.manifest.run_id,
                earlier.manifest.seed,
            )
        # So that defenses compile, and wrong settings or a wrong top are refused, before any wait.
        trial = self._model_design(len(labels.ids))
        trial.own_width = int(bool(job.labels and job.labels.features))
        ServerModel(job, trial, self._device)
        self._cohort = self._cohort_of(self.manifest.cohort) if self.manifest.cohort else None
        self._found: dict[Link, NDArray[np.int64]] = {}
        self._poor: dict[str, PoorOverlap] = earlier.poor_overlaps(job) if earlier else {}
        self._proofs: dict[str, NDArray[np.uint8]] = {}
        self._cache = MatchCache(cached) if job.id_matching == "private" else None
        """One secret for all blinds, so that a party that is matched again counts no id twice."""

    def meet(self, pool: PartyPool) -> None:
        """Match ids. A party that drops out here is matched again, alone."""
        links, found = pool.links, self._found
        new = [one for one, link in links.items() if link not in found and one not in self._kept]
        indexes = find_ids(pool, new, self._labels.ids, self._cache)
        self._proofs |= {party: index.proofs for party, index in indexes.items()}
        self._found = {link: found[link] for link in links.values() if link in found}
        self._found |= {links[party]: index.positions for party, index in indexes.items()}
        self._poor = {party: one for party, one in self._poor.items() if party not in indexes}
        self._poor |= poor_overlaps(self.job, self._labels, pool, indexes)

    def begin(self, pool: PartyPool, audit: Audit) -> VerticalTrainer:
        manifest = self.manifest
        manifest.cohort = self._choose(pool)
        self._cohort = cohort = self._cohort_of(manifest.cohort)
        trainer = self.new_trainer(pool, audit)
        manifest.save(self._run)
        rows = manifest.cohort.label_rows.numpy()
        write_rows(self._run, self._labels, rows, cohort.true.labels.tolist(), cohort.counts)
        counts = ", ".join(f"{count:,} {split}" for split, count in cohort.counts.items())
        log.info(
            "%s", f"Matched {len(cohort.ids):,} of {cohort.labelled:,} labelled rows: {counts}."
        )
        for warning in self._warnings(cohort):
            log.warning("%s", warning)
        for party, positions in zip(self.job.party_names, cohort.positions.T, strict=True):
            self._prove(pool, party, positions)
        # Sorted, so that their order says nothing about the label file's.
        rosters = zip(self.job.party_names, np.sort(cohort.positions[cohort.train].T), strict=True)
        requests = {party: Roster(rows[rows >= 0]) for party, rows in rosters}
        pool.ask_ready(requests, cohort.patience)
        return trainer

    def _choose(self, pool: PartyPool) -> ChosenRows:
        found = {link.hello.party: one for link, one in self._found.items()}
        try:
            found = send_cutoffs(pool, self._times, found, self._usable, partial(self._prove, pool))
            if self._earlier:
                chosen = self._earlier.cohort(self.job, found)
            else:
                chosen = choose_cohort(self.job, self._labels, found, self.manifest.seed)
        except NoCohort as error:
            error.explanation = "\n".join(one.warning(self.job) for one in self._poor.values())
            raise
        untimed = [party for party in chosen.untimed if party in self._kept]
        untimed += sorted(with_events(pool)) if self._times is None else []
        noted = {"poor_overlaps": [*self._poor.values()], "untimed": tuple(untimed)}
        return chosen.model_copy(update=noted)

    def _usable(self, found: Found) -> Rows:
        if self._earlier and (before := self._earlier.manifest.cohort):
            return before.label_rows.numpy()
        return joined_rows(self.job, self._labels, found)

    def _prove(self, pool: PartyPool, party: str, positions: Rows) -> None:
        """Only for rows that are then named to the party, so that it learns of no others."""
        link, proofs = pool.links.get(party), self._proofs.get(party)
        if link and PROOFS in link.hello.supports and proofs is not None and len(proofs):
            pool.tell(party, Prove(proofs[np.sort(positions[positions >= 0])]))

    def new_trainer(self, pool: PartyPool, audit: Audit) -> VerticalTrainer:
        cohort = self._cohort
        assert cohort
        design = self._model_design(len(cohort.train)).model_copy(
            update={"own_width": cohort.own_inputs.shape[1], "own": cohort.chosen.own}
            | {"mean": cohort.mean, "spread": cohort.spread}
        )
        model, fetcher = (
            ServerModel(self.job, design, self._device),
            BatchFetcher(cohort, pool, self.job),
        )
        return (ScoreTrainer if self.job.scores else NetworkTrainer)(model, fetcher, audit)

    def _warnings(self, cohort: Cohort) -> list[str]:
        poor = cohort.chosen.poor_overlaps
        warnings = overlap_warnings(self.job, poor, len(cohort.ids), cohort.labelled)
        return [*warnings, *map(untimed_warning, cohort.chosen.untimed)]

    def _cohort_of(self, chosen: ChosenRows) -> Cohort:
        return Cohort(chosen, self._labels, self.job.epsilon, self.manifest.seed, self._device)

    def _model_design(self, train_rows: int) -> ModelDesign:
        return ModelDesign(
            run_id=self.manifest.run_id,
            seed=self.manifest.seed,
            classes=self._labels.classes,
            train_rows=train_rows,
            batch_size=self.job.train.batch_size or default_batch_size(train_rows),
            own_width=0,
            own={},
            positive=self._positive,
            strata=strata_count(self._labels, self.job.epsilon),
            **(self._earlier.lineage(self.job) if self._earlier else {}),
        )

    def outline(self) -> dict[str, Any]:
        cohort, epsilon = self._cohort, self.job.epsilon
        assert cohort and self.job.labels
        rows = cohort.counts | {"labelled": cohort.labelled, "matched": cohort.chosen.matched}
        changed = (cohort.strata - 1) * stray_chance(epsilon, cohort.strata)
        return {
            "run_id": self.manifest.run_id,
            "kind": self.job.model.kind,
            "task": self.job.labels.task,
            "classes": list(cohort.classes),
            "rows": rows,
            "privacy": {"label_epsilon": epsilon, "labels_changed": changed},
            "poor_overlaps": [one.model_dump() for one in cohort.chosen.poor_overlaps],
            "warnings": self._warnings(cohort),
        }

    def conclude(
        self, trainer: VerticalTrainer, tracker: FaultTracker, began: float
    ) -> dict[str, Any]:
        return conclude(self._run, self.outline(), trainer, tracker, began)
