"""A party's side of the conversation, whatever carries it."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from securesplit.client import learner
from securesplit.client.catalog import OwnCatalog
from securesplit.client.consent import Consent, Objection, describe, record_sent
from securesplit.client.hook import Hook
from securesplit.client.learner import Learner
from securesplit.core import limits
from securesplit.core.checkpoints import Checkpoints, step_of
from securesplit.core.errors import Diverged, InputError, ProtocolError
from securesplit.core.features import Features, read_features
from securesplit.core.job import Device
from securesplit.core.models import choose_device
from securesplit.core.progress import report_progress
from securesplit.core.read_options import ReadOptions
from securesplit.core.seeds import fresh_seed
from securesplit.proto import messages as m

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PartySettings:
    name: str
    data: Path
    id_column: str
    folder: Path
    read: ReadOptions = field(default_factory=ReadOptions)
    id_setting: str = "--id"
    serving: bool = False
    seed: int | None = None
    device: Device = "auto"
    consent: Consent = field(default_factory=Consent)
    record: bool = True
    """Whether to keep sent.jsonl, which is of no use when nothing leaves the process."""


class Party:
    """Takes up the finished model if serving, else whatever run its folder holds."""

    def __init__(
        self, settings: PartySettings, hook: Hook, features: Features | None = None
    ) -> None:
        """`features` stand for the file in `settings`, if it has been read already."""
        self.settings = settings
        self._hook = hook
        self._device = choose_device(settings.device)
        self._checkpoints = Checkpoints(settings.folder, settings.name)
        self._features = features or read_features(
            settings.data, settings.id_column, settings.read, settings.id_setting
        )
        self._welcome: m.Welcome | None = None
        self._learner: Learner | None = None
        self._awaiting: tuple[int, Tensor, Tensor] | None = None
        self._step = 0
        self._seed = fresh_seed() if settings.seed is None else settings.seed
        self._take_up_folder()
        self._catalog = OwnCatalog(self._features.ids, self._seed)

    def _take_up_folder(self) -> None:
        settings, folder = self.settings, self.settings.folder
        stored = learner.stored_model(folder) if settings.serving else learner.stored_design(folder)
        if stored is None:
            return
        if stored["party"] != settings.name:
            raise InputError(f"{folder} belongs to '{stored['party']}'. Check --name and --out.")
        self._learner = Learner(stored, self._features, self._hook, folder, self._device)
        if settings.serving:
            self._learner.load_state(stored)
            return
        self._seed = stored["seed"]
        if self._learner.fingerprint != stored["fingerprint"]:
            raise InputError(
                f"{settings.data} has changed since the run in {folder} began. Resume with the "
                "same file, or start a new run in another folder."
            )

    @property
    def ids(self) -> list[str]:
        return self._features.ids

    @property
    def _run_id(self) -> str:
        return self._learner.design["run_id"] if self._learner else ""

    def hello(self) -> m.Hello:
        """Opens a stream. Nothing that was under way on the last one is carried over."""
        self._welcome = self._awaiting = None
        if self.settings.serving:
            return m.Hello(self.settings.name, "serve", self._run_id)
        whole = tuple(name for name, _ in self._checkpoints.whole(self._run_id))
        return m.Hello(self.settings.name, "train", self._run_id, whole)

    def handle(self, message: m.Message) -> m.FromParty | None:
        """Act on a message from the server; a request gets an answer."""
        if self._welcome is None:
            self._accept(m.expect(message, m.Welcome))
            return None
        welcome = self._welcome
        match message:
            case m.Ping():
                return m.Ready()
            case m.ListIds(offset):
                piece = self._catalog.piece(offset, welcome.plain_ids)
                what = "plain ids" if welcome.plain_ids else "id tags"
                self._record(what, count=len(piece.ids) + len(piece.tags))
                return piece
            case m.Match(points):
                self.settings.consent.count_ids(len(points))
                self._record("answers to blinded ids", count=len(points))
                return self._catalog.answer(points)
            case m.Roster(rows) if not welcome.serving:
                self._begin(welcome, self._catalog.rows(rows))
                return m.Ready()
            case m.Embed() if self._learner and not (welcome.serving and message.training):
                return self._embed(self._learner, message, welcome)
        if welcome.serving or self._learner is None:
            raise ProtocolError(f"sent {type(message).__name__} out of turn")
        return self._train(self._learner, message)

    def _train(self, model: Learner, message: m.Message) -> m.FromParty | None:
        match message:
            case m.Gradient() if self._awaiting:
                (ticket, rows, embedding), self._awaiting = self._awaiting, None
                gradient = m.checked_block(message, ticket, *embedding.shape)
                model.learn(rows, embedding, torch.from_numpy(gradient).to(self._device))
                return None
            case m.KeepBest() if not self._awaiting:
                model.keep_best()
                return None
            case m.UseBest() if not self._awaiting:
                model.use_best()
                return None
            case m.Checkpoint(name, keep) if len(keep) <= limits.KEPT_CHECKPOINTS:
                self._require_finite(model)
                self._checkpoints.save(_checked_name(name), self._run_id, model.state())
                self._checkpoints.keep_only({name, *keep})
            case m.Restore(name) if _checked_name(name) in self._checkpoints.names():
                model.load_state(self._checkpoints.load(name, self._run_id))
                log.info("Back at the checkpoint of step %d.", step_of(name))
            case m.Finish():
                self._require_finite(model)
                read = self.settings.read.model_dump(mode="json", exclude_defaults=True)
                model.save_model({"id": self.settings.id_column, "read": read})
            case _:
                raise ProtocolError(f"sent {type(message).__name__} out of turn")
        self._awaiting = None
        return m.Ready()

    def _accept(self, welcome: m.Welcome) -> None:
        self.settings.consent.approve(welcome, self.settings.serving)
        if self._run_id not in ("", welcome.run_id):
            raise Objection(
                f"The client's folder belongs to run {self._run_id}, and the server has run "
                f"{welcome.run_id}. Give the client's --out that run's folder, or a new one."
            )
        log.info("%s", describe(welcome))
        self._welcome = welcome

    def _begin(self, welcome: m.Welcome, train_rows: Tensor) -> None:
        if any(step_of(name) for name in self._checkpoints.names()):
            raise Objection(
                "The server wants to start again, which would discard this client's training. "
                "Restore the server's checkpoints, or start a new run in new folders."
            )
        settings = self.settings
        design = learner.new_design(settings.name, welcome, self._features, train_rows, self._seed)
        self._learner = Learner(design, self._features, self._hook, settings.folder, self._device)
        self._learner.save_design()
        self._awaiting = None

    def _embed(self, model: Learner, request: m.Embed, welcome: m.Welcome) -> m.Embedding:
        count, width = len(request.rows), model.design["embedding"]
        if (
            count > limits.BATCH_ROWS
            or 4 * count * width > limits.BLOCK_BYTES
            or count * sum(model.design["hidden"]) > limits.ACTIVATIONS
        ):
            raise ProtocolError(f"asked for {count:,} rows at once, which is past the limit")
        rows = self._catalog.rows(request.rows).to(self._device)
        self.settings.consent.count_people(self._features.ids[row] for row in rows.tolist())
        self._awaiting, self._step = None, request.step
        details: dict[str, object] = {"rows": count, "width": width}
        if request.training:
            embedding = model.hook.train(rows, request.step, request.epoch)
            self._awaiting = (request.ticket, rows, embedding)
            details["step"] = request.step
            report_progress("Epochs", request.epoch, welcome.epochs, f"step {request.step}")
        else:
            if welcome.serving:
                self.settings.consent.count_queries(count)
                details["ids"] = [self._features.ids[row] for row in rows.tolist()]
            with torch.no_grad():
                embedding = (model.hook.serve if welcome.serving else model.hook.evaluate)(rows)
        block = embedding.detach().cpu().numpy()
        if not m.is_tame(block):
            raise self._diverged("embeddings")
        self._record("embeddings", **details)
        return m.Embedding(request.ticket, block)

    def _require_finite(self, model: Learner) -> None:
        if not model.is_finite():
            raise self._diverged("weights")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"The {what} of {self.settings.name} overflowed at step {self._step}. "
            "Lower train.learning_rate."
        )

    def excluded(self) -> None:
        """The run goes on without this party."""
        if self._learner and not self.settings.serving:
            self._hook.finish()

    def _record(self, what: str, **details: object) -> None:
        if self.settings.record:
            record_sent(self.settings.folder, what, **details)


def _checked_name(name: str) -> str:
    if not limits.CHECKPOINT_NAME.fullmatch(name):
        raise ProtocolError("sent a malformed checkpoint name")
    return name
