"""A party's score: fitted once on the targets that the server sends, and explained on request."""

import functools
import hashlib
import logging
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from securesplit.client.hook import Hook
from securesplit.client.vertical.model import Block, PartyModel, Sender
from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.scores.objective import Floats, Ints, Objective
from securesplit.core.scores.scorer import Scorer
from securesplit.core.storage import State
from securesplit.proto import messages as m

if TYPE_CHECKING:
    from securesplit.client.own.learner import ModuleLearner, ModuleScorer

log = logging.getLogger(__name__)

_AUDITED_SCORES, _COST_OF_REASONS, _AUDITED_NAMES = 50_000, 10, 100

Fitted: TypeAlias = "Scorer | ModuleScorer"


class ScoreModel(PartyModel):
    _last_fit: tuple[tuple[Objective, bytes], tuple[Fitted, Floats]] | None = None
    """Outlasts a rollback, after which the same targets come again."""
    _learner: "ModuleLearner | None" = None

    @functools.cached_property
    def _encoder(self) -> TableEncoder:
        return TableEncoder.from_state(self.design.preprocessing["table"])

    def _reset(self) -> None:
        if self.builder and not self._learner:
            from securesplit.client.own.learner import learner_for

            parts = (self.features, self.design.preprocessing, self.inputs, self.design.embedding)
            self._learner = learner_for(
                self.builder, *parts, self.device, self.design.learning_rate
            )
        self._scorer: Fitted | None = None
        self._out_of_fold = np.empty((0, self.design.embedding))
        self._follow_inputs()

    def _follow_inputs(self) -> None:
        self._places = np.full(len(self.inputs), -1)
        self._places[self.design.train_rows] = np.arange(len(self.design.train_rows))
        if type(self.hook) is Hook:
            self.sender = Sender(self.features.ids, self._scores)
        else:
            from securesplit.client.vertical.hooked import HookSender

            self.sender = HookSender.of_scores(self, self._scores)

    def fit(self, request: m.Fit, order: Ints) -> None:
        """`order` has the rows that the targets belong to."""
        objective, targets = Objective(request.classes, request.stray), request.block
        if (
            targets.shape != (len(order), 1)
            or not m.is_tame(targets)
            or objective.classes == 1
            or objective.outputs != self.design.embedding
            or not 0 <= objective.stray * max(objective.classes, 1) < 1
            or (objective.classes and not np.isin(targets, np.arange(objective.classes)).all())
        ):
            raise ProtocolError("sent targets that do not fit the rows or the job")
        by_row = np.zeros(len(self.inputs), np.float32)
        by_row[order] = targets[:, 0]
        rows = self.design.train_rows
        self._learn(objective, by_row[rows].astype(np.float64))
        self.sender.learn(rows, by_row[rows])

    def _learn(self, objective: Objective, targets: Floats) -> None:
        """`targets` are those of the design's training rows."""
        task = (objective, hashlib.sha256(targets.data).digest())
        if not self._last_fit or self._last_fit[0] != task:
            log.info("Fitting a score on %s rows.", f"{len(targets):,}")
            rows = self.design.train_rows
            self._last_fit = task, self._cross_fit(self.inputs, targets, objective, rows=rows)
        self._scorer, self._out_of_fold = self._last_fit[1]

    def _cross_fit(
        self,
        inputs: Any,
        targets: Floats,
        objective: Objective,
        folds: Ints | None = None,
        rows: Ints | None = None,
    ) -> tuple[Fitted, Floats]:
        """As `Scorer.fit`, by the party's own module if it has one."""
        seed = self.design.seed
        if self._learner:
            inputs = inputs if rows is None else inputs[rows]
            return self._learner.fit(inputs, targets, objective, seed, folds)
        given = inputs, self._encoder.categorical, targets, objective, seed
        return Scorer.fit(*given, folds=folds, rows=rows, texts=self._encoder.texts.values())

    def _scores(self, rows: Ints) -> Block:
        """A training row's comes from models that never saw its target."""
        place, scorer = self._places[rows], self._fitted()
        scores = np.empty((len(rows), self.design.embedding))
        scores[place >= 0] = self._out_of_fold[place[place >= 0]]
        if (place < 0).any():
            scores[place < 0] = scorer.scores(self.inputs[rows[place < 0]])
        return scores.astype(np.float32)

    def reasons(self, rows: Ints) -> m.Reasons:
        if not isinstance(scorer := self._fitted(), Scorer):
            return self._no_reasons(rows)
        self.explained = True
        columns = scorer.telling_columns(self.inputs[rows], self._encoder.slots)
        used = np.unique(columns[columns >= 0])[: limits.IDS_A_MESSAGE]
        codes = np.where(np.isin(columns, used), used.searchsorted(columns) + 1, 0)
        names = self._encoder.names
        return m.Reasons(codes.reshape(len(rows), -1), tuple(names[column] for column in used))

    def _no_reasons(self, rows: Ints) -> m.Reasons:
        shape = (len(rows), self.design.embedding * limits.NAMED_COLUMNS)
        return m.Reasons(np.zeros(shape, np.int64), ())

    def all_sent(self, rows: Ints) -> tuple[Any, str]:
        scores = self._scores(rows)
        if not (self.explained and (reasons := self.reasons(rows)).names):
            return scores, "each row's score"
        # The first output's reasons: which column is named first, and which second.
        codes = reasons.codes[:, : limits.NAMED_COLUMNS]
        common = np.argsort(-np.bincount(codes.ravel()), stable=True)[:_AUDITED_NAMES]
        marks = (codes[:, None, :] == common[:, None]).reshape(len(rows), -1)
        return np.hstack([scores, marks]), "each row's score and the columns named as its reasons"

    def audited_rows(self) -> int:
        return _AUDITED_SCORES // self.design.embedding // (_COST_OF_REASONS * self.explained or 1)

    def _fitted(self) -> Fitted:
        if self._scorer is None:
            raise ProtocolError("asked for scores before it sent any targets")
        return self._scorer

    def weights(self) -> dict[str, Any]:
        return self._fitted().state()

    def state(self) -> State:
        weights = self._scorer.state() if self._scorer else {}
        return {"weights": weights, "out_of_fold": self._out_of_fold, "hook": self.sender.state()}

    def load_state(self, state: State) -> None:
        self._reset()
        if state["weights"]:
            self._scorer = (self._learner or Scorer).from_state(state["weights"])
        self._out_of_fold = state.get("out_of_fold", self._out_of_fold)
        self.sender.load_state(state["hook"])
