"""A party's score under caps on exposure: noised, and if that keeps more, without some columns.

Each id has one score for good. Two scores with the same noise would show their exact difference,
so an id also fixes the fold whose model scores it, and a run is fitted to one set of targets only.
"""

import hashlib
import logging
from dataclasses import dataclass
from typing import Any

import numpy as np

from securesplit.client.consent import ConsentError
from securesplit.client.privacy import noise
from securesplit.client.privacy.attackers import standardised
from securesplit.client.privacy.cap import (
    Caps,
    Measures,
    cannot_meet,
    exceeded,
    largest_allowed,
    targets_of,
)
from securesplit.client.privacy.inputs import apply
from securesplit.client.privacy.truth import Truth
from securesplit.client.vertical.model import Block
from securesplit.client.vertical.scores import Fitted, ScoreModel
from securesplit.core.inputs.features import TableFeatures
from securesplit.core.scores.objective import Floats, Ints, Objective
from securesplit.core.scores.scorer import FOLDS
from securesplit.core.storage import State
from securesplit.core.storage.manifests import Manifest
from securesplit.proto import messages as m

log = logging.getLogger(__name__)

# The range of a score's variance over its noise's.
_FAINTEST, _CLEAREST = 0.02, 200
_LEAST_ROWS = 100


class FittedTargets(Manifest):
    """Outside the checkpoints, since the server decides which of those count."""

    FILE, KIND = "targets.json", "digest of the targets"

    digest: str


@dataclass(frozen=True)
class _Attempt:
    scorer: Fitted
    measures: Measures
    over: list[str]
    """The columns that are past their caps without noise."""
    skill: float | None
    """How much of the targets the noised score explains; None if no noise is enough."""


class CappedScoreModel(ScoreModel):
    _chosen: _Attempt | None = None

    def _learn(self, objective: Objective, targets: Floats) -> None:
        if len(targets) < _LEAST_ROWS:
            raise ConsentError(f"This client needs {_LEAST_ROWS} training rows for its caps.")
        digest = hashlib.sha256(repr(objective).encode() + targets.tobytes()).hexdigest()
        if (FittedTargets.find(self.folder) or FittedTargets(digest=digest)).digest != digest:
            raise ConsentError(
                "This client caps its exposure, so it fits one score in a run, and the server has "
                "sent other targets than before. Start a new run in new folders."
            )
        FittedTargets(digest=digest).save(self.folder)
        self._chosen = self._chosen or self._choose(objective, targets)
        self._scorer, self.measures = self._chosen.scorer, self._chosen.measures

    def _choose(self, objective: Objective, targets: Floats) -> _Attempt:
        assert isinstance(self.features, TableFeatures)
        truth = Truth.of(self.features.table, self.design.preprocessing["table"], self.design.seed)
        caps, unmeasured = targets_of(self.design.caps, truth)
        if not truth.columns:
            raise cannot_meet(unmeasured)
        log.info("Fitting a score on %s rows.", f"{len(targets):,}")
        tried = [first := self._attempt(unmeasured, objective, targets, truth, caps)]
        if 0 < len(first.over) < len(truth.columns):
            tried.append(self._attempt(unmeasured + first.over, objective, targets, truth, caps))
        if not (allowed := [one for one in tried if one.skill is not None]):
            raise cannot_meet(first.over)
        best = max(allowed, key=lambda one: one.skill or 0)
        log.info("The client caps its exposure. %s", " ".join(best.measures.described()))
        return best

    def _attempt(
        self, left_out: list[str], objective: Objective, targets: Floats, truth: Truth, caps: Caps
    ) -> _Attempt:
        measures, rows = Measures(left_out=left_out), self.design.train_rows
        scorer, out_of_fold = self._cross_fit(
            self._without(measures, rows), targets, objective, self._folds(rows)
        )
        measures.score_spread = out_of_fold.std(0).tolist()
        clean = scorer.by_fold(self._without(measures, truth.rows), self._folds(truth.rows))
        noises = self._noise(measures, truth.rows)
        if over := exceeded(clean, truth, caps):
            ratio = largest_allowed(
                lambda ratio: exceeded(clean + noises / ratio**0.5, truth, caps),
                _FAINTEST,
                _CLEAREST,
            )
            if ratio is None:
                return _Attempt(scorer, measures, over, None)
            measures.score_kept = ratio / (1 + ratio)
        wanted = np.c_[targets] == range(objective.classes) if objective.outputs > 1 else targets
        ties = (standardised(out_of_fold) * standardised(np.c_[wanted])).mean(0).clip(0)
        return _Attempt(scorer, measures, over, float((ties**2).mean()) * measures.score_kept)

    def _without(self, measures: Measures, rows: Ints) -> Any:
        inputs = self.inputs[rows]
        apply(measures, inputs, self._encoder, (), self.design.seed)
        return inputs

    def _folds(self, rows: Ints) -> Ints:
        draws = noise.uniform(self.design.seed, "fold", self._ids(rows), 1)
        return (FOLDS * draws[:, 0]).astype(np.int64)

    def _noise(self, measures: Measures, rows: Ints) -> Floats:
        """As large as the score's own spread."""
        draws = noise.normal(self.design.seed, "score", self._ids(rows), self.design.embedding)
        return np.asarray(draws * measures.score_spread)

    def _ids(self, rows: Ints) -> list[str]:
        return [self.features.ids[row] for row in rows.tolist()]

    def _scores(self, rows: Ints) -> Block:
        scorer, measures = self._fitted(), self.measures
        assert measures
        scores = scorer.by_fold(self._without(measures, rows), self._folds(rows))
        scores += self._noise(measures, rows) * (1 / measures.score_kept - 1) ** 0.5
        return scores.astype(np.float32)

    def reasons(self, rows: Ints) -> m.Reasons:
        """None, since they would tell of the columns without noise."""
        return self._no_reasons(rows)

    def state(self) -> State:
        return super().state() | {"measures": self.measures and self.measures.model_dump()}

    def load_state(self, state: State) -> None:
        super().load_state(state)
        self.measures = state["measures"] and Measures.model_validate(state["measures"])
