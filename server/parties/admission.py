"""Who may join, and where a new stream waits until the server takes it up."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable

from securesplit.core import limits
from securesplit.core.config.job import Job
from securesplit.core.ids.rules import versioned
from securesplit.defenses.chain import aggregator_name
from securesplit.defenses.horizontal.setup import needs_fisher
from securesplit.proto.capabilities import (
    BLIND,
    FISHER,
    LOOKUP,
    NORMALIZE,
    PATCHES,
    SCORES,
    mismatch,
)
from securesplit.proto.messages import Goodbye, Hello, Welcome, quotable, wire_mode
from securesplit.server.parties.link import Link


def welcome_to(job: Job, run_id: str, serving: bool) -> Welcome:
    recovery = job.recovery
    waits = recovery.connect_seconds + recovery.wait_seconds + 10 * recovery.step_seconds
    blind = serving and job.serving.blind
    needs = {
        SCORES: job.scores,
        PATCHES: job.model.architecture == PATCHES,
        FISHER: needs_fisher(job),
        BLIND: blind,
        NORMALIZE: job.id_rules,
    }
    return Welcome(
        run_id=run_id,
        serving=serving,
        plain_ids=job.id_matching == "plain" and not (job.horizontal or blind),
        embedding=job.model.embedding,
        hidden=job.model.bottom,
        learning_rate=job.train.learning_rate,
        epochs=job.train.epochs or job.train.max_epochs,
        step_seconds=recovery.serve_seconds if serving else recovery.step_seconds,
        # A party that is done with matching hears nothing until the slowest one is.
        silence_seconds=min(max(waits, 6 * 3600), limits.SECONDS),
        architecture="" if job.model.architecture == "dense" else job.model.architecture,
        mode=wire_mode(job.mode),
        top=job.model.top_layers if job.horizontal else (),
        aggregator=aggregator_name(job),
        requires=tuple(name for name, needed in needs.items() if needed),
        label_epsilon=job.epsilon or 0,
        job_format=job.format,
        id_rules=versioned(job.id_rules),
        time_unit=job.labels.time_unit if job.labels and job.labels.time and not serving else "",
    )


class Admission(ABC):
    """The way into one run, in training or served."""

    def __init__(self, welcome: Welcome, parties: tuple[str, ...]) -> None:
        self.welcome = welcome
        self.parties = parties
        self.dismissal: Callable[[str], Goodbye | None] = lambda party: None
        """What a party is told if it may not come back."""
        self.report: Callable[[str, str], object] = lambda party, offence: None
        """Told of a known party's offence in the handshake."""
        self.told_ids: tuple[str, ...] = ()
        """The parties that the operator lets see which ids are asked about."""

    @abstractmethod
    def enter(self, link: Link) -> None:
        """Take up a stream that has been welcomed. Called on the transport's thread."""

    def refusal(self, hello: Hello) -> Goodbye | None:
        welcome = self.welcome
        if reason := mismatch(hello, welcome):
            return Goodbye("refused", reason)
        if hello.party not in self.parties:
            name = quotable(hello.party, 64)
            return Goodbye("refused", f"'{name}' is no party of this job. Check --name.")
        if hello.purpose == "preview":
            return None
        if dismissal := self.dismissal(hello.party):
            return dismissal
        if welcome.serving and hello.purpose != "serve":
            return Goodbye(
                "refused",
                "It serves predictions, and is training no model. Start the client with --serve, "
                "or once the operator has begun to train.",
            )
        if not welcome.serving and hello.purpose != "train":
            return Goodbye("refused", "It is training. Start the client without --serve.")
        if LOOKUP in hello.supports and hello.party not in self.told_ids:
            return Goodbye(
                "refused",
                "Live look-ups show this client every id that is asked about. Start it without "
                "--live, or ask the operator to name it in serving.reveal_ids_to, which blind "
                "serving rules out.",
            )
        if hello.run_id != welcome.run_id and welcome.serving:
            return Goodbye(
                "refused",
                f"The client's folder belongs to run {quotable(hello.run_id, 16)}, which the "
                f"server does not hold; it answers with run {welcome.run_id}. Give the client that "
                "run's folder, or ask the operator to add this one.",
            )
        if hello.run_id not in ("", welcome.run_id):
            return Goodbye(
                "refused",
                f"The client's folder belongs to run {quotable(hello.run_id, 16)}, and the server "
                f"has run {welcome.run_id}. Give the client's --out that run's folder, or an "
                "empty one to join a new run.",
            )
        return None


class AdmissionQueue(Admission):
    """Shared by the transport's thread and the one that trains."""

    def __init__(self, welcome: Welcome, parties: tuple[str, ...]) -> None:
        super().__init__(welcome, parties)
        self._waiting: dict[str, Link] = {}
        self._arrival = threading.Condition()
        self._closed: Goodbye | None = None

    def enter(self, link: Link) -> None:
        with self._arrival:
            if self._closed:
                link.close(self._closed)
            elif stale := self._waiting.get(link.hello.party):
                stale.close(REPLACED)
            self._waiting[link.hello.party] = link
            self._arrival.notify_all()

    def take(self, seconds: float = 0) -> list[Link]:
        """The streams that have come since the last call, waiting this long for a first one."""
        with self._arrival:
            self._arrival.wait_for(lambda: self._waiting, seconds)
            links, self._waiting = list(self._waiting.values()), {}
        return links

    def close(self, goodbye: Goodbye) -> None:
        """Give this answer to all who wait and all who come."""
        with self._arrival:
            self._closed = self._closed or goodbye
            for link in self._waiting.values():
                link.close(self._closed)


COME_BACK = Goodbye("retry", "it is stopping")
REPLACED = Goodbye("failed", "Another stream under the same name has taken this one's place.")
