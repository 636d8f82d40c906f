"""A training run from the first handshake to the last goodbye, through whatever faults."""

import contextlib
import logging
import time
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.core.errors import Diverged, InputError, SecureSplitError
from securesplit.core.job import Job
from securesplit.core.models import choose_device
from securesplit.proto.messages import Goodbye, Roster
from securesplit.server.attendance import Attendance, PartiesMissing
from securesplit.server.audit import Audit
from securesplit.server.cohort import Cohort, Join, NoCohort, choose_cohort
from securesplit.server.conclusion import conclude
from securesplit.server.design import Design
from securesplit.server.directory import fetch_directories, locate
from securesplit.server.labels import read_labels
from securesplit.server.link import Link
from securesplit.server.lobby import COME_BACK, Lobby, welcome_to
from securesplit.server.panel import Panel, PartyLost
from securesplit.server.predictor import Predictor
from securesplit.server.records import write_rows
from securesplit.server.recovery import Recovery
from securesplit.server.splits import check_test_column
from securesplit.server.standing import Standing
from securesplit.server.stopping import Paused, Stopped, StopRequest
from securesplit.server.training import Trainer

log = logging.getLogger(__name__)


class Coordinator:
    def __init__(self, job: Job, run: Path, seed: int | None, stop: StopRequest) -> None:
        """Checks all that can be checked alone. Without `seed`, a secret one is drawn."""
        self._job = job = job.model_copy(update={"attack": None})
        if job.labels is None:
            raise InputError("A server needs 'labels' and 'parties'. Use `run` for a 'dataset'.")
        self._began = time.monotonic()
        self._run = run
        self._stop = stop
        self._device = choose_device(job.device)
        self._labels = read_labels(job.labels)
        check_test_column(self._labels, job.train)
        self._design = design = Design.open(run, job, self._labels, seed)
        trial = design.of_model(self._labels.classes, len(self._labels.ids), 0)
        self._trial_chain = Predictor(job, trial, self._device).chain
        self._audit = Audit(run, design.run_id)
        self._standing = standing = Standing(run, self._audit, job.recovery.max_faults)
        self.lobby = Lobby(welcome_to(job, design.run_id, serving=False), job.party_names)
        self.lobby.dismissal, self.lobby.report = standing.dismissal, standing.fault
        self._panel = Panel(
            job.party_names, job.model.embedding, job.recovery.step_seconds, standing.fault, stop
        )
        self._recovery = Recovery(run, design.run_id, self._panel)
        self._attendance = Attendance(self.lobby, self._panel, standing, self._recovery, stop)
        self._goes_on = job.recovery.policy == "continue"
        self._cohort = Cohort(design.cohort, self._labels, self._device) if design.cohort else None
        self.pause_epoch: int | None = None
        """An epoch before which to save and stop, as if asked to."""
        self._trainer: Trainer | None = None
        """Set only while its state is fit to be saved."""

    def run(self, keep_parties: bool = False) -> dict[str, Any]:
        """Train with the parties that come to the lobby, and return the result."""
        goodbye = Goodbye("failed", "It has a problem of its own; its operator's log says which.")
        try:
            for defense in self._trial_chain.defenses:
                defense.warm_up()
            result = self._outlast_faults()
            goodbye = Goodbye("done")
            return result
        except SecureSplitError as error:
            if keep_parties and isinstance(error, Stopped):
                goodbye = COME_BACK
            # Other messages may quote an id, a label or a path.
            elif isinstance(error, NoCohort | PartiesMissing | Stopped | Diverged):
                goodbye = Goodbye("refused" if error.exit_code == 2 else "failed", str(error))
            raise
        finally:
            self.lobby.close(goodbye)
            self._panel.dismiss_all(goodbye)

    def _outlast_faults(self) -> dict[str, Any]:
        limits = self._job.recovery
        wait = (limits.connect_seconds, "recovery.connect_seconds")
        if self._recovery.saved_step is None:
            self._enrol(*wait)
        try:
            while True:
                try:
                    trainer = self._trainer or self._resume(*wait)
                    self._train(trainer)
                    self._trainer = None
                    return conclude(self._run, trainer, self._standing, self._began)
                except PartyLost:
                    self._meet_loss()
        except PartiesMissing as error:
            self._save_what_is_left()
            raise PartiesMissing(f"{error} Continue the run with --resume.") from error

    def _meet_loss(self) -> None:
        """Apply the missing-party policy. If the run goes on, it does so from a checkpoint."""
        limits = self._job.recovery
        if limits.policy != "wait" and (missing := self._attendance.missing()):
            why = "no party is left" if self._goes_on else "recovery.policy is 'stop'"
            raise PartiesMissing(
                f"Lost {', '.join(missing)} at step {self._standing.step}, and {why}."
            )
        self._attendance.gather(limits.wait_seconds, "recovery.wait_seconds", all_needed=True)
        self._trainer = None

    def _save_what_is_left(self) -> None:
        if self._trainer and self._trainer.step != self._recovery.saved_step:
            self._panel.needs_all = False
            self._recovery.save(self._trainer.step, self._trainer.state())

    def _enrol(self, seconds: float, setting: str) -> None:
        """Match ids and save step 0. A party that drops out here is matched again, alone."""
        found: dict[Link, NDArray[np.int64]] = {}
        while True:
            self._attendance.gather(seconds, setting, all_needed=not self._goes_on)
            for party in self._attendance.missing():
                self._standing.exclude(party, "it did not join in time")
            self._panel.needs_all = False
            links = self._panel.links
            new = [party for party, link in links.items() if link not in found]
            books = fetch_directories(self._panel, new, self._job.id_matching == "plain")
            located = locate(self._panel, books, self._labels.ids)
            found = {link: found[link] for link in links.values() if link in found}
            found |= {links[party]: positions for party, positions in located.items()}
            if links and not self._attendance.missing():
                with contextlib.suppress(PartyLost):
                    return self._begin({link.hello.party: found[link] for link in found})

    def _begin(self, found: dict[str, NDArray[np.int64]]) -> None:
        design = self._design
        design.cohort = choose_cohort(self._job, self._labels, found, design.seed)
        self._cohort = cohort = Cohort(design.cohort, self._labels, self._device)
        trainer = self._new_trainer(cohort)
        design.save()
        write_rows(self._run, cohort.ids, cohort.labels.tolist(), cohort.counts)
        counts = ", ".join(f"{count:,} {split}" for split, count in cohort.counts.items())
        log.info(
            "Matched %s of %s labelled rows: %s.",
            f"{len(cohort.ids):,}",
            f"{cohort.labelled:,}",
            counts,
        )
        self._panel.needs_all = True
        # Sorted, so that their order says nothing about the label file's.
        rosters = zip(self._job.party_names, np.sort(cohort.positions[cohort.train].T), strict=True)
        self._panel.ask_ready({party: Roster(rows[rows >= 0]) for party, rows in rosters})
        self._recovery.save(0, trainer.state())
        self._trainer = trainer

    def _new_trainer(self, cohort: Cohort) -> Trainer:
        design = self._design.of_model(cohort.classes, len(cohort.train), cohort.own.shape[1])
        model = Predictor(self._job, design, self._device)
        return Trainer(model, Join(cohort, self._panel), self._audit)

    def _resume(self, seconds: float, setting: str) -> Trainer:
        assert self._cohort
        self._standing.step = self._standing.step or self._recovery.saved_step or 0
        self._attendance.gather(seconds, setting, all_needed=not self._goes_on)
        self._panel.needs_all = not self._goes_on
        trainer = self._new_trainer(self._cohort)
        trainer.load_state(self._recovery.roll_back(exactly=not self._goes_on))
        self._audit.record("rollback", step=trainer.step)
        self._trainer = trainer
        return trainer

    def _train(self, trainer: Trainer) -> None:
        self._panel.needs_all = not self._goes_on
        excluded: dict[str, str] = {}
        self._standing.step = trainer.step
        while not trainer.is_done():
            if self._goes_on:
                for party in self._attendance.admit():
                    self._recovery.catch_up(party)
                    log.info("%s is back at step %d.", party, trainer.step)
            self._attendance.dismiss_barred()
            paused = trainer.epoch == self.pause_epoch
            on_schedule = trainer.step % self._job.recovery.checkpoint_steps == 0
            # An exclusion outlasts a rollback, so the evidence for it has to as well.
            due = on_schedule or excluded or paused or self._stop.made
            if due and trainer.step != self._recovery.saved_step:
                self._recovery.save(trainer.step, trainer.state())
            self._stop.check()
            if paused:
                raise Paused
            excluded = trainer.take_step()
            for party, defense in excluded.items():
                self._standing.exclude(party, f"the defense '{defense}' blamed it")
            self._standing.step = trainer.step
