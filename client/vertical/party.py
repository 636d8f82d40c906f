"""A party's side of the conversation, whatever carries it."""

import numpy as np

from securesplit.client.hook import Hook
from securesplit.client.participant import Participant, out_of_turn
from securesplit.client.privacy.cap import caps_for, require_within
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.blind import OwnRecords
from securesplit.client.vertical.catalog import OwnCatalog
from securesplit.client.vertical.cutoffs import OwnCutoffs
from securesplit.client.vertical.kinds import build_model, prepare
from securesplit.client.vertical.matched import AskedRows, Matches
from securesplit.client.vertical.model import (
    FinishedParty,
    GradientModel,
    PartyDesign,
    PartyModel,
    kind_of,
    new_design,
)
from securesplit.client.vertical.scores import ScoreModel
from securesplit.core import limits
from securesplit.core.config.model_names import bare, named_builder, stored_builder
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.errors import Diverged, InputError, ProtocolError
from securesplit.core.ids.shapes import shapes_of
from securesplit.core.inputs.features import EventFeatures, Features
from securesplit.core.progress import report_progress
from securesplit.core.scores.objective import Ints
from securesplit.core.seeds import fresh_seed
from securesplit.core.storage import State
from securesplit.proto import messages as m
from securesplit.proto.capabilities import BLIND, EVENTS, REASONS, SHAPES
from securesplit.proto.packing import PACKED, pack


class VerticalParty(Participant):
    """Takes up the finished model if serving, else whatever run its folder holds."""

    def __init__(
        self, settings: PartySettings, hook: Hook, features: Features | None = None
    ) -> None:
        """`features` stand for the file in `settings`, if it has been read already."""
        own = settings.own
        offers = (REASONS,) * own.reasons + (EVENTS,) * bool(own.events)
        offers += (SHAPES,) * (own.id_shapes and not settings.serving)
        super().__init__(
            settings.name,
            settings.folder,
            settings.consent,
            "vertical",
            settings.serving,
            offers,
            own.normalize,
        )
        self.settings = settings
        self._hook = hook
        self._features = features or settings.features()
        self.ids = self._features.ids
        """Those of the catalog. In training on events, the features are of fewer."""
        self._cutoffs: OwnCutoffs | None = None
        if isinstance(self._features, EventFeatures) and not settings.serving:
            self._cutoffs = OwnCutoffs(self._features.events, settings)
        self._model: PartyModel | None = None
        self._awaiting: tuple[m.Embed, Ints, int] | None = None
        """The request, rows and width of the block whose gradient is due."""
        self._scored: tuple[int, Ints] | None = None
        """The ticket and rows of the last scores, which may be explained once."""
        self._step = 0
        self._tested = 0
        self._proved: Ints | None = None
        self._asked = AskedRows(Matches(), 0)
        self._seed = fresh_seed() if settings.seed is None else settings.seed
        self._caps = caps_for(self._features, settings.own.max_exposure)
        given = None if settings.serving else settings.model
        self._builder = named_builder(given) if given else None
        self._take_up_folder()
        self._own_model = bool(self._builder)
        listed = self._model.sender.listed() if self._model and settings.serving else self.ids
        self._catalog = OwnCatalog(
            listed, self._seed, MatchCache(settings.own.cache_for(self.name))
        )
        self._records: OwnRecords | None = None
        if settings.serving and isinstance(self._model, ScoreModel):
            self._records = OwnRecords(
                listed, self._catalog.order, self._model, settings.own.reasons
            )

    def _take_up_folder(self) -> None:
        settings, folder = self.settings, self.settings.folder
        if not (settings.serving or PartyDesign.is_in(folder)):
            return
        stored = settings.stored(FinishedParty if settings.serving else PartyDesign)
        require_within(stored.caps, self._caps)
        if self._cutoffs and stored.cutoffs is not None:
            self._features = self._cutoffs.resumed(stored.cutoffs)
        if settings.serving and stored.model:
            self._builder = stored_builder(stored.model, settings.model, settings.model_setting)
        elif bare(stored.model) != bare(self._builder.name if self._builder else ""):
            began = f"the model {bare(stored.model)!r}" if stored.model else "the built-in model"
            raise InputError(
                f"The run in {folder} began with {began}. Resume with that, or start a new run in "
                "another folder."
            )
        self._caps, self._model = stored.caps, self._model_for(stored)
        if settings.serving:
            self._model.load_state(dict(stored))
            return
        self._seed, self._asked = stored.seed, AskedRows(stored.matches, len(self.ids))
        settings.require_same_data(stored.fingerprint, self._model.fingerprint)

    def _model_for(self, design: PartyDesign) -> PartyModel:
        return build_model(
            design, self._features, self._hook, self.folder, self.settings.device, self._builder
        )

    def staleness(self) -> str | None:
        """What there is to say of answers that come from old events."""
        return self._features.staleness() if isinstance(self._features, EventFeatures) else None

    def _in_features(self, rows: Ints) -> Ints:
        return self._cutoffs.in_features(rows) if self._cutoffs else rows

    @property
    def _run_id(self) -> str:
        return self._model.design.run_id if self._model else ""

    def _accept(self, welcome: m.Welcome) -> None:
        super()._accept(welcome)
        if rules := self.settings.own.normalize:
            self.settings.record_sent("id rules", normalize=rules)
        prepare(kind_of(welcome), self.settings.device)

    def _drop_pending(self) -> None:
        self._awaiting = self._scored = None

    def _state(self) -> State:
        assert self._model
        self._require_finite(self._model)
        return self._model.state()

    def _load_state(self, state: State) -> None:
        assert self._model
        self._model.load_state(state)

    def _act(self, message: m.Message, welcome: m.Welcome) -> m.FromParty | None:
        if isinstance(message, m.Match) and len(message.points) > limits.IDS_A_MESSAGE:
            raise ProtocolError(f"sent more than {limits.IDS_A_MESSAGE:,} points at once")
        if BLIND in welcome.requires:
            return self._serve_blind(message)
        match message:
            case m.ListIds(offset):
                piece = self._catalog.piece(offset, welcome.plain_ids)
                what = "plain ids" if welcome.plain_ids else "id tags"
                self.settings.record_sent(what, count=len(piece.ids) + len(piece.tags))
                return piece
            case m.Match(points):
                self.settings.consent.count_ids(points)
                self._tested += len(points)
                self.settings.record_sent("answers to blinded ids", count=len(points))
                return m.Matched(self._catalog.answer(points, not welcome.serving))
            case m.DescribeIds() if SHAPES in self._hello.supports:
                shapes = shapes_of(self.ids)
                self.settings.record_sent("id shapes", shapes=shapes)
                return m.IdShapes(tuple(shapes), tuple(shapes.values()))
            case m.Prove(proofs) if not welcome.serving:
                self._proved = self._catalog.proved(proofs)
                return None
            case m.Cutoffs(times) if self._cutoffs and welcome.time_unit:
                self._require_untrained()
                asked = AskedRows(self._matches(welcome), len(self.ids))
                return self._cutoffs.answer(times, self._catalog, asked)
            case m.Roster(rows) if not welcome.serving:
                self._begin(welcome, self._catalog.rows(rows))
                return m.Ready()
            case m.Embed() if self._model and not (welcome.serving and message.training):
                self._asked.admit(asked_for := self._catalog.rows(message.rows))
                return self._embed(self._model, message, self._in_features(asked_for), welcome)
            case m.Explain(ticket) if self._scored and isinstance(self._model, ScoreModel):
                (due, scored), self._scored = self._scored, None
                if ticket != due or not self.settings.own.reasons:
                    raise out_of_turn(message)
                reasons = self._model.reasons(scored)
                self.settings.record_sent("reasons", rows=len(scored), columns=reasons.names)
                return reasons
        if welcome.serving or self._model is None:
            raise out_of_turn(message)
        return self._train(self._model, message)

    def _serve_blind(self, message: m.Message) -> m.FromParty:
        match message:
            case m.ListRecords(offset) if self._records:
                piece = self._records.piece(offset)
                count = len(piece.records)
                self.settings.record_sent("sealed records", rows=count, columns=piece.names)
                return piece
            case m.Match(points) if self._records:
                self.settings.consent.count_ids(points)
                self.settings.consent.count_queries(len(points))
                self.settings.record_sent("answers to blind queries", count=len(points))
                return m.Matched(self._records.key.answer(points))
        raise out_of_turn(message)

    def _train(self, model: PartyModel, message: m.Message) -> m.FromParty | None:
        match message:
            case m.Fit() if isinstance(model, ScoreModel):
                listed = self._catalog.order
                listed = self._cutoffs.places[listed] if self._cutoffs else listed
                model.fit(message, listed[np.isin(listed, model.design.train_rows)])
            case m.Gradient() | m.PackedGradient() if self._awaiting and isinstance(
                model, GradientModel
            ):
                (request, rows, width), self._awaiting = self._awaiting, None
                due = (request.ticket, len(rows), width)
                if isinstance(message, m.PackedGradient) and request.bits in PACKED:
                    gradient = m.checked_packed(message, *due, request.bits)
                else:
                    gradient = m.checked_block(m.expect(message, m.Gradient), *due)
                model.learn(rows, gradient)
                return None
            case m.KeepBest() if not self._awaiting and isinstance(model, GradientModel):
                model.keep_best()
                return None
            case m.UseBest() if not self._awaiting and isinstance(model, GradientModel):
                model.use_best()
                return None
            case m.Finish():
                self._require_finite(model)
                model.save_model(self.settings.source())
            case _:
                raise out_of_turn(message)
        self._awaiting = None
        return m.Ready()

    def _begin(self, welcome: m.Welcome, train_rows: Ints) -> None:
        self._require_untrained()
        matches = self._matches(welcome)
        (asked := AskedRows(matches, len(self.ids))).admit(train_rows)
        if self._cutoffs:
            self._features = self._cutoffs.begun(timed=bool(welcome.time_unit))
        train_rows = self._in_features(train_rows)
        design = new_design(
            self.name, welcome, self._features, train_rows, self._seed, self._caps, self._builder
        )
        self._model = self._model_for(design.model_copy(update={"matches": matches}))
        self._asked = asked
        self._model.save_design()
        self._awaiting = None

    def _matches(self, welcome: m.Welcome) -> Matches:
        if welcome.plain_ids:
            return Matches()
        if self._proved is not None:
            return Matches(rows=self._proved)
        # Only the first release, which has no formats and no capabilities, may give no proof.
        return Matches(tested=0 if welcome.job_format or welcome.requires else self._tested)

    def _embed(
        self, model: PartyModel, request: m.Embed, rows: Ints, welcome: m.Welcome
    ) -> m.FromParty:
        count, width = len(request.rows), model.design.embedding
        scores = isinstance(model, ScoreModel)
        self._consent.check_request(count, width, None if scores else model.design.hidden)
        self.settings.consent.count_people(self._features.ids[row] for row in rows.tolist())
        self._awaiting, self._step = None, request.step
        details: dict[str, object] = {"rows": count, "width": width}
        if request.training:
            block = model.sender.train(rows, request.step, request.epoch)
            self._awaiting = (request, rows, block.shape[1])
            details["step"] = request.step
            report_progress("Epochs", request.epoch, welcome.epochs, f"step {request.step}")
        else:
            if welcome.serving:
                self.settings.consent.count_queries(count)
                details["ids"] = [self._features.ids[row] for row in rows.tolist()]
            block = (model.sender.serve if welcome.serving else model.sender.evaluate)(rows)
        if not m.is_tame(block):
            raise self._diverged("embeddings")
        self._scored = (request.ticket, rows) if scores else None
        self.settings.record_sent("scores" if scores else "embeddings", **details)
        if request.bits in PACKED:
            return m.PackedEmbedding(request.ticket, pack(block, request.bits))
        return m.Embedding(request.ticket, block)

    def _require_finite(self, model: PartyModel) -> None:
        if not model.is_finite():
            raise self._diverged("weights")

    def _diverged(self, what: str) -> Diverged:
        return Diverged(
            f"The {what} of {self.settings.name} overflowed at step {self._step}. "
            "Lower train.learning_rate."
        )

    def excluded(self) -> None:
        """The run goes on without this party."""
        if self._model and not self.settings.serving:
            self._model.sender.finish()
