"""A ridge-penalised linear model on the terms of a side's text columns, weighted by TF-IDF."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import scipy

from securesplit.core.inputs.text import MAX_TERMS
from securesplit.core.scores.linear import solve, squared
from securesplit.core.scores.objective import Floats, Ints, Sample
from securesplit.core.scores.rows import Rows

# Tried in turn, while the held-out loss falls by this share.
_VARIANCES, _PROGRESS = (0.05, 0.25, 1.25, 6, 30), 0.01
# The terms of all rows that are fitted on, and the known terms times the outputs.
_MOST_TERMS, _MOST_WEIGHTS = 10_000_000, 200_000
_TYPICAL_ROWS = 1_000


@dataclass(frozen=True)
class TextSlots:
    """The other learners take each text as one input: its count of terms, in its first slot."""

    runs: Collection[range]

    def kept(self, width: int) -> Ints:
        dropped = [slot for run in self.runs for slot in run[1:]]
        return np.delete(np.arange(width), np.array(dropped, np.int64))

    def places(self, width: int) -> Ints:
        """Of the texts, among the slots that are kept."""
        return self.kept(width).searchsorted([run.start for run in self.runs])

    def counted(self, inputs: Floats) -> Floats:
        if not self.runs:
            return inputs
        plain = inputs.take(self.kept(inputs.shape[1]), 1)
        for run, place in zip(self.runs, self.places(inputs.shape[1]), strict=True):
            plain[:, place] = (inputs[:, run.start : run.stop] > 0).sum(1)
        return plain

    def counted_rows(self, rows: Rows) -> Rows:
        return Rows.of(np.concatenate([*map(self.counted, rows.pieces())])) if self.runs else rows


@dataclass(frozen=True)
class _Text:
    start: int
    stop: int
    terms: Ints
    """The numbers of the terms that have a weight, in rising order."""
    rarity: Floats

    @classmethod
    def fit(cls, rows: Rows, run: range, most: int) -> Self:
        counts = np.zeros(MAX_TERMS + 1, np.int64)
        for piece in rows.pieces():
            numbers = piece[:, run.start : run.stop]
            counts += np.bincount(numbers[numbers > 0].astype(np.int64), minlength=len(counts))
        commonest = np.argsort(-counts, stable=True)[: np.clip(np.count_nonzero(counts), 1, most)]
        terms = np.sort(commonest)
        return cls(run.start, run.stop, terms, 1 + np.log((1 + len(rows)) / (1 + counts[terms])))

    def features(self, inputs: Floats) -> Any:
        """Sparse, with a length of 1 for each row that has a term."""
        numbers = inputs[:, self.start : self.stop]
        rows, found = np.nonzero(numbers > 0)[0], numbers[numbers > 0].astype(np.int64)
        places = self.terms.searchsorted(found).clip(max=len(self.terms) - 1)
        known = self.terms[places] == found
        rows, places = rows[known], places[known]
        sizes = self.rarity[places] / np.sqrt(np.bincount(rows, self.rarity[places] ** 2))[rows]
        entries = sizes, (rows.astype(np.int32), places.astype(np.int32))
        return scipy.sparse.csr_array(entries, (len(inputs), len(self.terms)))


@dataclass(frozen=True)
class Words:
    texts: list[_Text]
    weights: Floats
    """Folds x terms x outputs. The last term is a constant."""
    typical: Floats
    """Outputs x texts: the effects of the average row."""

    @classmethod
    def fit(
        cls, runs: Collection[range], rows: Rows, sample: Sample, random: np.random.Generator
    ) -> Self:
        """`runs` has each text column's inputs."""
        typical = rows.some(_TYPICAL_ROWS, random).array()
        usual = 1 + sum((typical[:, run.start : run.stop] > 0).sum(1).mean() for run in runs)
        chosen = np.sort(random.permutation(len(rows))[: int(_MOST_TERMS / usual)])
        rows, most = rows.take(chosen), _MOST_WEIGHTS // (len(runs) * len(sample.start))
        texts = [_Text.fit(rows, run, most) for run in runs]
        features = scipy.sparse.vstack([_features(texts, piece) for piece in rows.pieces()], "csr")
        words = cls(texts, _cross_fitted(features, sample.take(chosen)), np.zeros(1))
        return replace(words, typical=words.effects(typical).mean(0))

    def scores(self, inputs: Floats, fold: int | None) -> Floats:
        """Of training rows by the model of their `fold`, or of others by the mean of all."""
        weights = self.weights.mean(0) if fold is None else self.weights[fold]
        return np.asarray(_features(self.texts, inputs) @ weights)

    def effects(self, inputs: Floats) -> Floats:
        """Rows x outputs x texts: what each adds to the score of the average row."""
        ends = np.cumsum([len(text.terms) for text in self.texts])
        parts = zip(self.texts, np.split(self.weights.mean(0), ends), strict=False)
        effects = np.stack([text.features(inputs) @ weights for text, weights in parts], 2)
        return np.asarray(effects - self.typical)

    @property
    def slots(self) -> TextSlots:
        return TextSlots([range(text.start, text.stop) for text in self.texts])

    def state(self) -> dict[str, Any]:
        return vars(self) | {"texts": [*map(vars, self.texts)]}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        return cls([_Text(**one) for one in state["texts"]], state["weights"], state["typical"])


def _features(texts: list[_Text], inputs: Floats) -> Any:
    constant = scipy.sparse.csr_array(np.ones((len(inputs), 1)))
    return scipy.sparse.hstack([*(text.features(inputs) for text in texts), constant], "csr")


def _cross_fitted(features: Any, sample: Sample) -> Floats:
    held = [sample.folds == fold for fold in range(sample.folds.max() + 1)]
    # A row without weight teaches nothing, and the folds need no copies of the features.
    tasks = [(features, replace(sample, weights=sample.weights * ~rows)) for rows in held]
    evidence = [_evidence(*task) for task in tasks]
    lowest, best = np.inf, np.zeros((len(held), features.shape[1], len(sample.start)))
    for variance in _VARIANCES:
        starts = zip(tasks, evidence, best, strict=True)
        weights = np.stack([solve(*task, variance * each, first) for task, each, first in starts])
        scores = np.zeros((len(sample.folds), len(sample.start)))
        for rows, fitted in zip(held, weights, strict=True):
            scores[rows] = (features @ fitted)[rows]
        loss = sample.loss(scores)[0]
        if loss < lowest:
            best = weights
        if loss > lowest * (1 - _PROGRESS):
            break
        lowest = loss
    return best


def _evidence(features: Any, sample: Sample) -> Floats:
    """A term that plainly goes with the targets is penalised less, or a few telling words would
    drown among thousands. This is 1 plus its score test's statistic."""
    _, gradient, curvature = sample.loss(np.zeros((len(sample.targets), len(sample.start))))
    statistics = (features.T @ gradient) ** 2 / (squared(features) @ curvature).clip(1e-12)
    return np.asarray(1 + statistics[:-1].mean(1))
