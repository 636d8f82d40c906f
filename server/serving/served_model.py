"""One run as a server holds it: its engine, label file, decision log and partners' admission."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine, Iterator
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any

from securesplit.core.config.job import Job
from securesplit.core.config.sides import LabelsConfig
from securesplit.core.errors import InputError, SecureSplitError
from securesplit.core.models.networks import choose_device
from securesplit.core.reloading import ServedFile
from securesplit.core.storage.lineup import Role
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto.messages import Goodbye
from securesplit.server import metrics
from securesplit.server.model import ServerModel
from securesplit.server.monitoring.effects import positive_class
from securesplit.server.monitoring.feeds import FeedMonitor
from securesplit.server.parties.admission import Admission, welcome_to
from securesplit.server.parties.link import Link
from securesplit.server.records.blinding import blinding_secret
from securesplit.server.records.decisions import DecisionLog
from securesplit.server.serving.answerer import Answerer
from securesplit.server.serving.engine import ServingEngine
from securesplit.server.serving.own_columns import OwnColumns
from securesplit.server.serving.partner import Partner

log = logging.getLogger(__name__)

_ABSENT = Goodbye("excluded", "This party did not finish the run, so it has no part in it.")
_RETIRING_SECONDS = 120.0
# The event loop holds its tasks only weakly.
_TASKS: set[asyncio.Task[None]] = set()


def in_background(work: Coroutine[Any, Any, None]) -> None:
    _TASKS.add(task := asyncio.create_task(work))
    task.add_done_callback(_TASKS.discard)


class ServedModel(Admission):
    def __init__(
        self,
        job: Job,
        home: Path,
        run: Path,
        worker: Executor,
        partners: dict[tuple[str, str], Partner],
    ) -> None:
        """The model and its defenses are the run's; `job` gives the label file and deadlines.
        Its partners are added to `partners`, by run and name, unless another refit's are there."""
        model = ServerModel.load(
            run, choose_device(job.device), job.model.own_top, "model.top in the job"
        )
        self.name, self._run = model.design.name, run
        if job.id_rules not in ((), rules := model.job.id_rules):
            log.warning("The model in %s keeps its own rules for ids: [%s].", run, ", ".join(rules))
        job = job.with_id_rules(rules)
        settings = job.model_copy(update={"model": model.job.model, "privacy": model.job.privacy})
        super().__init__(welcome_to(settings, model.run_id, serving=True), model.parties)
        self.dismissal, self.told_ids = self._dismissal, job.serving.reveal_ids_to
        if job.labels is None:
            raise self._wrong_job()
        if job.serving.without_partners and not model.design.own_width:
            raise InputError(
                f"The model in {run} uses no column of the label file, so it cannot answer without "
                "partners. Set serving.without_partners to false."
            )
        if job.serving.blind and not model.job.scores:
            raise InputError(
                f"The model in {run} is a network, and serving.blind is for score models. Serve a "
                "score model, or set serving.blind to false."
            )
        where = job.labels.path or str(job.labels)
        self._file = ServedFile(where, partial(_read_own, model, job.labels))
        self._monitor = FeedMonitor.of(model, run, quiet=True) if job.serving.monitor else None
        self._decisions = _decision_log(job, run, model)
        answerer = Answerer(model, self._monitor, self._decisions, job.serving.without_partners)
        its_own = {
            party: partners.setdefault((model.run_id, party), Partner(party, self.welcome))
            for party in model.parties
            if party not in model.absent
        }
        if self._monitor:
            for partner in its_own.values():
                partner.monitors.add(self._monitor)
        seconds = job.recovery.serve_seconds
        secret = None if job.serving.blind or self.welcome.plain_ids else blinding_secret(home)
        self.engine = ServingEngine(answerer, self._file.rows, its_own, seconds, worker, secret)
        self._calls = 0
        self._closed: Goodbye | None = None

    def require_parties(self, job: Job) -> None:
        if job.party_names != self.parties:
            raise self._wrong_job()

    def _wrong_job(self) -> InputError:
        return InputError(
            f"The run in {self._run} has the parties {', '.join(self.parties)}. Give the job that "
            "trained it."
        )

    def _dismissal(self, party: str) -> Goodbye | None:
        partner = self.engine.partners.get(party)
        return partner.dismissal() if partner else _ABSENT if party in self.parties else None

    def enter(self, link: Link) -> None:
        if self._closed:
            link.close(self._closed)
        else:
            in_background(self.engine.partners[link.hello.party].admit(link))

    def take_role(self, role: Role) -> None:
        """Only the live model's partners and feeds are in the metrics."""
        metrics.MODEL_READY.labels(self.name, role).set_function(lambda: not self.engine.away())
        if self._monitor:
            self._monitor.set_quiet(role != "live")
        if role == "live":
            for party, partner in self.engine.partners.items():
                metrics.CONNECTED.labels(party).set_function(partial(getattr, partner, "connected"))

    @contextlib.contextmanager
    def answering(self) -> Iterator[ServingEngine]:
        self._calls += 1
        try:
            yield self.engine
        finally:
            self._calls -= 1

    async def retire(self, goodbye: Goodbye, seconds: float = _RETIRING_SECONDS) -> None:
        """Take no more streams, and give the calls under way so long to end."""
        self._closed = goodbye
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._calls:
                    await asyncio.sleep(0.05)
        await self.tidy()

    async def tidy(self) -> None:
        if self._decisions:
            await asyncio.to_thread(self._decisions.tidy)

    async def reload(self, as_it_is: bool) -> None:
        if not self.engine.model.design.own_width:
            log.info("The model uses no column of the label file, so there is nothing to reload.")
            return
        try:
            await asyncio.to_thread(self._file.reload, as_it_is)
        except SecureSplitError as error:
            log.error("Still serving the rows read before. %s", error)
            return
        self.engine.own = self._file.rows
        log.info("Read %s again.", self._file.path)


def _read_own(model: ServerModel, labels: LabelsConfig) -> OwnColumns:
    own = OwnColumns(model.design.own, labels)
    own.load(labels)
    return own


def _decision_log(job: Job, run: Path, model: ServerModel) -> DecisionLog | None:
    if not job.serving.log:
        if (folder := RunFolder(run).decisions).exists():
            log.warning("serving.log is off, so the old days in %s are not deleted.", folder)
        return None
    threshold = model.top.decision.threshold
    if threshold is not None and not model.classes:
        threshold = model.design.mean + model.design.spread * threshold
    positive = model.classes[positive_class(model)] if len(model.classes) == 2 else None
    about = {"run_id": model.run_id, "positive": positive, "threshold": threshold}
    return DecisionLog(run, job.serving.log_days, about)
