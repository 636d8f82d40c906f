"""One side's score: boosted trees and a linear model on its own columns, cross-fitted and blended.

Inputs are rows x slots as `TableEncoder` gives them for scores: quantities as they are,
categories by number, a text as its terms' numbers, and NaN for no value.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from securesplit.core.limits import NAMED_COLUMNS
from securesplit.core.scores.basis import Basis
from securesplit.core.scores.linear import Linear
from securesplit.core.scores.objective import Floats, Ints, Objective, Sample
from securesplit.core.scores.rows import Rows, one_of_each
from securesplit.core.scores.trees import Trees
from securesplit.core.scores.words import TextSlots, Words
from securesplit.core.seeds import generator

FOLDS = 5
# Five models see four times the rows between them. Where half of the rows are plenty, two will do.
_ROWS_TIMES_FOLDS = 1_000_000
# The blend that is expected, and how firmly in nats. Early stopping flatters the trees, and
# under noise by more than their real gain, so the labels then have less say.
_USUAL_BLEND, _FIRMNESS = np.array([0.7, 0.3, 1]), 20
# A second column is named if it has this share of the first one's effect.
_WORTH_NAMING = 1 / 3
_TYPICAL_ROWS, _BLENDED_SCORES = 5_000, 1_000_000


@dataclass(frozen=True)
class Scorer:
    linear: Linear
    trees: Trees
    blend: Floats
    """The weights of `linear`, `trees` and any `words`."""
    start: Floats
    typical: Floats
    """The linear effects of the average row. TreeSHAP's are relative to it already."""
    words: Words | None = None

    @classmethod
    def fit(
        cls,
        inputs: Any,
        categorical: Sequence[bool],
        targets: Floats,
        objective: Objective,
        seed: int,
        weights: Floats | None = None,
        folds: Ints | None = None,
        rows: Ints | None = None,
        texts: Collection[range] = (),
    ) -> tuple[Self, Floats]:
        """The scorer, and each training row's score by models that never saw its target.
        `rows` are those of `inputs` that the targets belong to, if not all. `texts` has the slots
        of each text column."""
        random, whole, slots = generator(seed, "scorer"), Rows.of(inputs, rows), TextSlots(texts)
        trained = slots.counted_rows(whole)
        categorical = [categorical[slot] for slot in slots.kept(len(categorical))]
        weights = np.ones(len(targets)) if weights is None else weights / weights.mean()
        basis = Basis.fit(trained, categorical, random)
        if folds is None:
            # Codes have few rows each, however long the table is.
            count = FOLDS if basis.codes else np.clip(_ROWS_TIMES_FOLDS // len(targets), 2, FOLDS)
            folds = (random.permutation(len(targets)) % count).astype(np.int8)
        sample = Sample(objective, targets, weights, folds, objective.start(targets, weights))
        linear = Linear.fit(basis, trained, sample, random)
        trees, by_trees = Trees.fit(basis, trained, sample, random)
        words = Words.fit(texts, whole, sample, random) if texts else None
        by_words = [_by_fold(words.scores, whole, folds)] if words else []
        held_out = np.stack([_by_fold(linear.scores, trained, folds), by_trees, *by_words], 2)
        order = random.permutation(len(targets))
        typical = linear.effects(trained.take(order[:_TYPICAL_ROWS]).array()).mean(0)
        some = np.sort(order[: _BLENDED_SCORES // objective.outputs])
        blend = _blend(held_out[some], sample.take(some))
        scorer = cls(linear, trees, blend, sample.start, typical, words)
        return scorer, scorer._blended(held_out)

    def scores(self, inputs: Any) -> Floats:
        """Rows x outputs, by the mean of the folds' models."""
        return self._blended(_each_once(lambda some: self._each(some, None), Rows.of(inputs)))

    def by_fold(self, inputs: Any, folds: Ints) -> Floats:
        """Rows x outputs, each row by the models that were fitted without its fold."""
        return self._blended(_by_fold(self._each, Rows.of(inputs), folds))

    def _each(self, inputs: Floats, fold: int | None) -> Floats:
        """Rows x outputs x members."""
        plain = self._slots.counted(inputs)
        members = [one.scores(plain, fold) for one in (self.linear, self.trees)]
        return np.stack([*members, self.words.scores(inputs, fold)] if self.words else members, 2)

    @property
    def _slots(self) -> TextSlots:
        return self.words.slots if self.words else TextSlots(())

    def _blended(self, members: Floats) -> Floats:
        scores = (members * self.blend).sum(2) + self.start
        return np.asarray(scipy.special.log_softmax(scores, 1) if len(self.start) > 1 else scores)

    def telling_columns(self, inputs: Any, columns: Sequence[int]) -> Ints:
        """Rows x outputs x NAMED_COLUMNS: the columns that most move each score the way that it
        lies from the average, or -1. `columns` gives each slot's."""
        owners = np.eye(max(columns) + 1)[np.take(columns, self._slots.kept(len(columns)))]

        def rank(some: Any) -> Ints:
            plain = self._slots.counted(some)
            effects = self.blend[0] * (self.linear.effects(plain) - self.typical)
            if owners.shape[1] > 1:
                effects += self.blend[1] * self.trees.effects(plain)
            if self.words:
                places = self._slots.places(len(columns))
                effects[:, :, places] += self.blend[2] * self.words.effects(some)
            effects = (effects.reshape(-1, len(owners)) @ owners).reshape(*effects.shape[:2], -1)
            if effects.shape[1] > 1:
                effects -= effects.mean(1, keepdims=True)
            effects *= np.where(effects.sum(2, keepdims=True) < 0, -1, 1)
            named, least = [], _WORTH_NAMING * effects.max(2, keepdims=True)
            for _ in range(NAMED_COLUMNS):
                best = effects.argmax(2, keepdims=True)
                named.append(np.where(np.take_along_axis(effects, best, 2) >= least, best, -1))
                np.put_along_axis(effects, best, -np.inf, 2)
            return np.concatenate(named, 2)

        return np.asarray(_each_once(rank, Rows.of(inputs), len(self.start)))

    def state(self) -> dict[str, Any]:
        own = {"linear": self.linear.weights, "trees": self.trees.state()}
        own["words"] = self.words and self.words.state()
        return vars(self) | own | {"basis": self.linear.basis.state()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        basis = Basis.from_state(state["basis"])
        trees = Trees.from_state(basis, state["trees"], len(state["start"]))
        rest = (state[key] for key in ("blend", "start", "typical"))
        words = Words.from_state(state["words"]) if state.get("words") else None
        return replace(cls(Linear(basis, state["linear"]), trees, *rest), words=words)


def _by_fold(score: Callable[[Floats, int], Floats], rows: Rows, folds: Ints) -> Floats:
    parts = [
        score(piece, fold)
        for fold in np.unique(folds).tolist()
        for piece in rows.take(folds == fold).pieces()
    ]
    scores = np.empty((len(rows), *parts[0].shape[1:]))
    scores[folds.argsort(stable=True)] = np.concatenate(parts)
    return scores


def _each_once(work: Callable[[Any], Any], rows: Rows, outputs: int = 1) -> Any:
    """A few columns of categories have few different rows."""
    kinds = rows.kinds()
    distinct = rows if kinds is None else rows.take(one_of_each(kinds))
    done = np.concatenate([work(piece) for piece in distinct.pieces(outputs)])
    return done if kinds is None else done[kinds]


def _blend(members: Floats, sample: Sample) -> Floats:
    firmness, usual = _FIRMNESS / sample.objective.signal**4, _USUAL_BLEND[: members.shape[2]]

    def cost(blend: Floats) -> tuple[float, Floats]:
        loss, gradient, _ = sample.loss((members * blend).sum(2))
        unusual = blend - usual
        slope = np.einsum("rom,ro->m", members, gradient) + 2 * firmness * unusual
        return loss + firmness * (unusual**2).sum(), slope

    return np.asarray(
        scipy.optimize.minimize(cost, usual, jac=True, bounds=[(0.01, 4)] * len(usual)).x
    )
