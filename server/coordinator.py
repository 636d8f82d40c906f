"""A training run from the first handshake to the last goodbye, through whatever faults."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from securesplit.core.config.job import Job
from securesplit.core.errors import Diverged, InputError, SecureSplitError
from securesplit.proto.messages import Goodbye
from securesplit.server.horizontal.mode import HorizontalMode
from securesplit.server.parties.admission import COME_BACK, AdmissionQueue, welcome_to
from securesplit.server.parties.checkpoints import CheckpointManager
from securesplit.server.parties.faults import FaultTracker, blamed_by
from securesplit.server.parties.link import Link
from securesplit.server.parties.pool import PartyLost, PartyPool
from securesplit.server.parties.rendezvous import PartiesMissing, Rendezvous
from securesplit.server.records.audit import Audit
from securesplit.server.report.reporter import Reporter
from securesplit.server.stopping import Paused, Stopped, StopRequest
from securesplit.server.training.manifest import RunManifest, as_stored
from securesplit.server.training.trainer import BaseTrainer, NoCohort, NoRows
from securesplit.server.vertical.earlier import EarlierRun
from securesplit.server.vertical.mode import VerticalMode

log = logging.getLogger(__name__)


class TrainingMode(Protocol):
    """What differs between the modes."""

    manifest: RunManifest[Any]
    essential: tuple[str, ...]
    """The members without which no policy can go on."""

    def meet(self, pool: PartyPool) -> None:
        """What can be done with each member alone, as it arrives."""

    def begin(self, pool: PartyPool, audit: Audit) -> BaseTrainer: ...

    def new_trainer(self, pool: PartyPool, audit: Audit) -> BaseTrainer: ...

    def outline(self) -> dict[str, Any]:
        """The run's id, classes and rows, once it has begun."""

    def conclude(self, trainer: Any, tracker: FaultTracker, began: float) -> dict[str, Any]: ...


class Coordinator:
    def __init__(
        self,
        job: Job,
        run: Path,
        seed: int | None,
        stop: StopRequest,
        earlier: EarlierRun | None = None,
    ) -> None:
        """Checks all that can be checked alone. Without `seed`, a secret one is drawn."""
        job = as_stored(job, run)
        if job.dataset:
            needs = "'parties'" if job.horizontal else "'labels' and 'parties'"
            raise InputError(f"A server needs {needs}. Use `run` for a 'dataset'.")
        self._began = time.monotonic()
        self._stop = stop
        if job.horizontal and earlier:
            raise InputError("Only a vertical score model can be refitted. Check the job's mode.")
        self._mode: TrainingMode = (
            HorizontalMode(job, run, seed)
            if job.horizontal
            else VerticalMode(job, run, seed, earlier)
        )
        manifest = self._mode.manifest
        # With what the labels have settled.
        self._job = job = Job.parse(manifest.job, "The job")
        self._audit = Audit(run, manifest.run_id)
        self._tracker = tracker = FaultTracker(run, self._audit, job.recovery.max_faults)
        self.admission = AdmissionQueue(
            welcome_to(job, manifest.run_id, serving=False), job.members
        )
        self.admission.dismissal, self.admission.report = tracker.dismissal, tracker.fault
        self._pool = PartyPool(
            job.members, job.model.embedding, job.recovery.step_seconds, tracker.fault, stop
        )
        self._recovery = CheckpointManager(run, manifest.run_id, self._pool)
        self._rendezvous = Rendezvous(self.admission, self._pool, tracker, self._recovery, stop)
        self._reporter = Reporter(run, job, self._pool, tracker)
        self._goes_on = job.recovery.policy == "continue"
        self.pause_epoch: int | None = None
        """An epoch before which to save and stop, as if asked to."""
        self._trainer: BaseTrainer | None = None
        """Set only while its state is fit to be saved."""
        if earlier:
            self._replay(earlier.links(job, run))

    def _replay(self, links: Sequence[Link]) -> None:
        kept = {link.hello.party for link in links}
        needless = Goodbye("refused", "It is refitting, and has this party's scores already.")
        self.admission.dismissal = lambda party: (
            needless if party in kept else self._tracker.dismissal(party)
        )
        for link in links:
            self.admission.enter(link)

    def run(self, keep_parties: bool = False) -> dict[str, Any]:
        """Train with the parties that are admitted, and return the result."""
        goodbye = Goodbye("failed", "It has a problem of its own; its operator's log says which.")
        try:
            result = self._outlast_faults()
            goodbye = Goodbye("done")
            self._reporter.update()
            return result
        except SecureSplitError as error:
            self._reporter.update(str(error))
            if keep_parties and isinstance(error, Stopped):
                goodbye = COME_BACK
            # Other messages may quote an id, a label or a path.
            elif isinstance(error, NoCohort):
                goodbye = Goodbye("refused", error.for_parties)
            elif isinstance(error, PartiesMissing | Stopped | Diverged):
                goodbye = Goodbye("failed", str(error))
            raise
        finally:
            self.admission.close(goodbye)
            self._pool.dismiss_all(goodbye)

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
                    return self._mode.conclude(trainer, self._tracker, self._began)
                except PartyLost:
                    self._meet_loss()
                    if self._goes_on:
                        # Whoever is away now joins when it returns, and holds nobody up.
                        wait = (0, wait[1])
        except PartiesMissing as error:
            self._save_what_is_left()
            raise PartiesMissing(f"{error} Continue the run with --resume.") from error

    def _meet_loss(self) -> None:
        """Apply the missing-party policy. If the run goes on, it does so from a checkpoint."""
        limits = self._job.recovery
        if self._pool.interrupted:
            # No policy is meant for parties that the server's own stall has cut off.
            self._rendezvous.wait_for(tuple(self._pool.interrupted), limits.wait_seconds)
            self._pool.interrupted.clear()
        if self._goes_on:
            self._rendezvous.wait_for(self._mode.essential, limits.wait_seconds)
            if self._pool.links:
                self._require_essential()
                self._trainer = None
                return
        if limits.policy != "wait" and (missing := self._rendezvous.missing()):
            why = "no party is left" if self._goes_on else "recovery.policy is 'stop'"
            raise PartiesMissing(
                f"Lost {', '.join(missing)} at step {self._tracker.step}, and {why}."
            )
        self._rendezvous.gather(limits.wait_seconds, "recovery.wait_seconds", all_needed=True)
        self._trainer = None

    def _save_what_is_left(self) -> None:
        if self._trainer and self._trainer.step != self._recovery.saved_step:
            self._pool.needs_all = False
            self._save(self._trainer)

    def _save(self, trainer: BaseTrainer) -> None:
        self._recovery.save(trainer.step, trainer.state())
        self._reporter.update()

    def _enrol(self, seconds: float, setting: str) -> None:
        """Get to know the members, and save step 0."""
        while True:
            self._rendezvous.gather(seconds, setting, all_needed=not self._goes_on)
            self._require_essential()
            for party in self._rendezvous.missing():
                self._tracker.exclude(party, "it did not join in time")
            self._pool.needs_all = False
            self._mode.meet(self._pool)
            if self._pool.links and not self._rendezvous.missing():
                self._pool.needs_all = True
                try:
                    trainer = self._mode.begin(self._pool, self._audit)
                    self._recovery.save(0, trainer.state())
                    self._trainer = trainer
                    return
                except PartyLost:
                    pass
                except NoRows as error:
                    if not self._goes_on or len(self._pool.links) == 1:
                        raise
                    self._tracker.exclude(error.party, error.for_parties.rstrip("."))

    def _require_essential(self) -> None:
        for name in self._mode.essential:
            if name not in self._pool.links:
                why = self._tracker.barred(name) or "it is not connected"
                raise PartiesMissing(f"The run cannot go on without {name}, and {why}.")
        if self._pool.links.keys() <= set(self._mode.essential):
            raise PartiesMissing("No party is left; audit.jsonl says why.")

    def _resume(self, seconds: float, setting: str) -> BaseTrainer:
        self._tracker.step = self._tracker.step or self._recovery.saved_step or 0
        self._rendezvous.gather(seconds, setting, all_needed=not self._goes_on)
        self._require_essential()
        self._pool.needs_all = not self._goes_on
        trainer = self._mode.new_trainer(self._pool, self._audit)
        trainer.load_state(self._recovery.roll_back(exactly=not self._goes_on))
        self._audit.record("rollback", step=trainer.step)
        self._trainer = trainer
        return trainer

    def _train(self, trainer: BaseTrainer) -> None:
        self._pool.needs_all = not self._goes_on
        excluded: dict[str, str] = {}
        self._tracker.step = trainer.step
        self._reporter.follow(trainer, self._mode.outline())
        self._reporter.update()
        while not trainer.is_done():
            if self._goes_on:
                for party in self._rendezvous.admit():
                    self._recovery.catch_up(party)
                    trainer.note_return(party)
                    log.info("%s is back at step %d.", party, trainer.step)
            self._rendezvous.dismiss_barred()
            paused = trainer.epoch == self.pause_epoch
            on_schedule = trainer.step % self._job.recovery.checkpoint_steps == 0
            # An exclusion outlasts a rollback, so the evidence for it has to as well.
            due = on_schedule or excluded or paused or self._stop.made
            if due and trainer.step != self._recovery.saved_step:
                self._save(trainer)
            self._stop.check()
            if paused:
                raise Paused
            excluded = trainer.take_step()
            for party, defense in excluded.items():
                self._tracker.exclude(party, blamed_by(defense))
            self._tracker.step = trainer.step
        if trainer.saves_at_end and trainer.step != self._recovery.saved_step:
            self._rendezvous.dismiss_barred()
            self._save(trainer)
