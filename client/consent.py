"""What a partner lets its client do."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import get_args

from securesplit.client.counts import Counts
from securesplit.core import limits
from securesplit.core.config.events import TimeUnit
from securesplit.core.config.job import ModelConfig, RecoveryConfig, TrainConfig
from securesplit.core.errors import InputError, ProtocolError
from securesplit.proto.capabilities import BLIND, PATCHES, SCORES, mismatch, rule_names
from securesplit.proto.messages import RUN_ID, Array, Hello, Welcome, quotable

_DISCLOSURES = {
    "splitfed": "The server gets the labels of training rows, and the fed server the weights.",
    "u-shaped": "Labels stay here, and every pinned client gets the weights.",
}
SHAPES_DISCLOSURE = (
    "If the server asks why few ids match, the client sends their commonest shapes, such as "
    "AA-9999. `securesplit check` shows them, and --no-id-shapes withholds them."
)


class ConsentError(InputError):
    """The client will not do what the server asks. The message may be sent to the server."""


class CapReached(ConsentError):
    """No stream may go on, since the caps are for all of them together."""


@dataclass
class Consent:
    """The caps are for all streams, models and replicas together."""

    allow_plain_ids: bool = False
    max_width: int = limits.EMBEDDING_WIDTH
    max_ids: int | None = None
    max_queries: int | None = None
    counts: Counts = field(default_factory=Counts)

    def approve(self, hello: Hello, welcome: Welcome) -> None:
        check_welcome(hello, welcome)
        if welcome.serving != (hello.purpose == "serve"):
            raise ConsentError(
                "The server asks for predictions, which this client was not started for. "
                "Start it with --serve to allow them."
                if welcome.serving
                else "The server is training, but this client serves. Start it without --serve."
            )
        if welcome.plain_ids and not self.allow_plain_ids:
            raise ConsentError(
                "The job matches ids in plain text, which shows the server every id in the file. "
                "Have it set to 'matching: private', or start the client with --allow-plain-ids."
            )
        if welcome.embedding > self.max_width:
            raise ConsentError(
                f"The job asks for embeddings of width {welcome.embedding}, and the client allows "
                f"{self.max_width}. Have model.embedding lowered, or raise --max-width."
            )

    def check_request(self, rows: int, width: int, hidden: Iterable[int] | None) -> None:
        """Scores have no `hidden` layers, and are worked out a piece at a time."""
        batch = hidden is None or (
            rows <= limits.BATCH_ROWS and rows * sum(hidden) <= limits.ACTIVATIONS
        )
        if not batch or 4 * rows * width > limits.BLOCK_BYTES:
            raise ProtocolError(f"asked for {rows:,} rows at once, which is past the limit")

    def count_ids(self, points: Array) -> None:
        """A point that comes again can only test the same id, so it counts once."""
        distinct = (point.tobytes() for point in points)
        if self.max_ids is not None and not self.counts.add_distinct(
            "points", distinct, self.max_ids
        ):
            raise CapReached(
                f"The server wants to match more than the {self.max_ids:,} ids that the client "
                "allows. Raise --max-ids if that is agreed."
            )

    def count_people(self, ids: Iterable[str]) -> None:
        """A server may name rows without matching them: with plain ids, or when serving."""
        distinct = (id_.encode() for id_ in ids)
        if self.max_ids is not None and not self.counts.add_distinct(
            "people", distinct, self.max_ids
        ):
            raise CapReached(
                f"The server wants embeddings for more than the {self.max_ids:,} ids that the "
                "client allows. Raise --max-ids if that is agreed."
            )

    def count_queries(self, count: int) -> None:
        if self.max_queries is not None and not self.counts.add_queries(count, self.max_queries):
            raise CapReached(
                f"The server wants predictions for more than the {self.max_queries:,} rows that "
                "the client allows. Raise --max-queries if that is agreed."
            )


def check_welcome(hello: Hello, welcome: Welcome) -> None:
    """Hold a server's settings to the limits of a job file."""
    if reason := mismatch(hello, welcome):
        raise ConsentError(reason)
    where = "sent a job that is out of bounds"
    try:
        ModelConfig.parse({"embedding": welcome.embedding, "bottom": welcome.hidden}, where)
        ModelConfig.parse({"architecture": quotable(welcome.architecture, 64) or "dense"}, where)
        ModelConfig.parse({"embedding": welcome.embedding, "bottom": welcome.top}, where)
        TrainConfig.parse({"learning_rate": welcome.learning_rate}, where)
        RecoveryConfig.parse({"step_seconds": welcome.step_seconds}, where)
        RecoveryConfig.parse({"wait_seconds": welcome.silence_seconds}, where)
    except InputError as error:
        raise ProtocolError(str(error)) from error
    if welcome.mode == "u-shaped" and not welcome.top:
        raise ProtocolError("sent a backbone without layers")
    if welcome.mode and welcome.architecture == PATCHES:
        raise ProtocolError("asked for an architecture that clients cannot share")
    if SCORES in welcome.requires and welcome.embedding > limits.SCORES:
        raise ProtocolError(f"asked for more than {limits.SCORES} scores a row")
    blind_fits = welcome.serving and SCORES in welcome.requires and not welcome.plain_ids
    if BLIND in welcome.requires and not blind_fits:
        raise ProtocolError("asked for blind serving of a job that cannot have it")
    if welcome.time_unit not in ("", *get_args(TimeUnit)):
        raise ProtocolError("sent an unknown unit of time")
    if not RUN_ID.fullmatch(welcome.run_id):
        raise ProtocolError("sent a malformed run id")


def describe(welcome: Welcome, events: bool = False, own_model: bool = False) -> str:
    """The job in words, for the partner to read before anything is sent. `events` says whether
    its table is one of events, and `own_model` whether it brings its own."""
    matching = "in plain text: the server sees them all" if welcome.plain_ids else "privately"
    disclosure = _DISCLOSURES.get(welcome.mode, f"Ids are matched {matching}.")
    if SCORES in welcome.requires:
        task, labels = "train a score model", " The client gets the labels with no privacy."
        count = "one score" if welcome.embedding == 1 else f"{welcome.embedding} scores"
        model = "boosted trees and a linear model"
    else:
        task, labels = f"train, {welcome.epochs} epochs at most", ""
        front = f"the convolutions '{welcome.architecture}' and " if welcome.architecture else ""
        count = f"{welcome.embedding} numbers"
        model = f"{front}hidden layers {list(welcome.hidden)} "
        model += f"trained at rate {welcome.learning_rate:g}"
    if welcome.label_epsilon:
        labels = f" Labels are differentially private, at epsilon = {welcome.label_epsilon:g}."
    rules = f" Ids need --normalize {rule_names(welcome.id_rules, ',')}." * bool(welcome.id_rules)
    if welcome.serving:
        task, labels = "answer prediction requests", ""
    if BLIND in welcome.requires:
        disclosure = (
            "Serving is blind: the client sends every row sealed, and can count the queries that "
            "open them but not read them."
        )
    if events and welcome.time_unit:
        disclosure += (
            f" The client gets one time for each matched row, to the {welcome.time_unit}, counts "
            "only earlier events, and tells the server which rows have none."
        )
    elif events:
        disclosure += " The server sends no times, so every event up to the table's end counts."
    return (
        f"Run {welcome.run_id}: {task}. {disclosure}{rules}{labels} For each row asked, the "
        f"client sends {count}, from {'its own model' if own_model else model}."
    )
