"""Boosted trees by LightGBM, one model for each fold, stopped together."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from securesplit.core.scores import shap
from securesplit.core.scores.basis import Basis
from securesplit.core.scores.library import lightgbm
from securesplit.core.scores.objective import Floats, Ints, Sample
from securesplit.core.scores.rows import Rows, merged

if TYPE_CHECKING:
    from lightgbm import Booster, Dataset

SETTINGS = {
    "learning_rate": 0.1,
    "num_leaves": 12,
    "min_data_in_leaf": 10,
    "lambda_l2": 10,
    "feature_fraction": 0.7,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "cat_smooth": 20,
    "cat_l2": 10,
    "min_data_per_group": 50,
    "min_data_in_bin": 1,
    "feature_pre_filter": False,
    "deterministic": True,
    "force_col_wise": True,
    "verbose": -1,
}
# Codes say little one by one, so their trees need more leaves.
CODE_SETTINGS = {"num_leaves": 32, "lambda_l2": 3}
_MOST_ROUNDS, _ROUNDS_A_CHECK, _PATIENCE = 600, 5, 3
# A check counts as progress if the loss has fallen by this share.
_PROGRESS = 2e-4
_LEAST_ROWS, _ROWS_FOR_BINS = 50, 200_000
# LightGBM counts whole rows, so its limits of 10 rows and more allow for merging about so many.
_MOST_MERGED = 8


@dataclass(frozen=True)
class Trees:
    basis: Basis
    boosters: list["Booster"]
    """Empty where the rows are too few or too alike to be split."""
    outputs: int

    @classmethod
    def fit(
        cls, basis: Basis, rows: Rows, sample: Sample, random: np.random.Generator
    ) -> tuple[Self, Floats]:
        """With each row's score by the model of its fold."""
        outputs, signal = len(sample.start), sample.objective.signal
        settings = settings_for(signal, bool(basis.codes))
        settings |= {"objective": "none", "num_class": outputs, "seed": int(random.integers(2**31))}
        bins = lightgbm().Dataset(
            _features(basis, rows.some(_ROWS_FOR_BINS, random).array(), training=True),
            categorical_feature=np.flatnonzero(basis.categorical).tolist(),
            params=settings,
        )
        count, features = len(rows), range(bins.construct().num_feature())
        if count < _LEAST_ROWS or max(map(bins.feature_num_bin, features)) < 2:
            return cls(basis, [], outputs), np.zeros((count, outputs))
        rows, sample, places = merged(rows, sample, _MOST_MERGED)
        if len(rows) < count:
            sample = replace(sample, weights=sample.weights * len(rows) / count)
            settings = _for_merged(settings, len(rows) / count)
        parts = enumerate(_by_fold(_binned(basis, rows, bins), sample.folds))
        folds = [_Fold(*data, sample, number, settings) for number, data in parts]
        held_out, stopping = np.zeros((len(rows), outputs)), Stopping(signal)
        for rounds in stopping.checks():
            if stopping.improves(rounds, sum(fold.boost() for fold in folds)):
                for fold in folds:
                    held_out[fold.held], fold.kept = fold.scores, fold.booster.current_iteration()
        texts = [fold.booster.model_to_string(fold.kept) for fold in folds]
        boosters = [lightgbm().Booster(model_str=text) for text in texts]
        return cls(basis, boosters, outputs), held_out[places]

    def scores(self, inputs: Floats, fold: int | None) -> Floats:
        """Of training rows by the model of their `fold`, or of others by the mean of all."""
        features = _features(self.basis, inputs, training=fold is not None)
        chosen = self.boosters if fold is None else self.boosters[fold : fold + 1]
        total = np.zeros((len(inputs), self.outputs))
        for booster in chosen:
            total += np.reshape(booster.predict(features, raw_score=True), total.shape)
        return total / max(len(chosen), 1)

    def effects(self, inputs: Floats) -> Floats:
        """Rows x outputs x inputs: what each adds to the score, by TreeSHAP."""
        features = _features(self.basis, inputs, training=False)
        slots = [*range(inputs.shape[1]), *2 * [one.slots[0] for one in self.basis.codes]]
        total = np.zeros((len(slots), self.outputs, len(inputs))).T
        for number, booster in enumerate(self.boosters):
            if len(inputs) < shap.LEAST_ROWS:
                found = booster.predict(features, pred_contrib=True)
                total += np.reshape(found, (*total.shape[:2], -1))[:, :, :-1]
            else:
                total += shap.contributions(booster, self._splits[number], features)
        for feature, slot in [*enumerate(slots)][inputs.shape[1] :]:
            total[:, :, slot] += total[:, :, feature]
        return total[:, :, : inputs.shape[1]] / max(len(self.boosters), 1)

    @cached_property
    def _splits(self) -> list[list[list[shap.Split]]]:
        return [shap.splits_by_round(booster) for booster in self.boosters]

    def state(self) -> list[Any]:
        """LightGBM's text format, compressed."""
        texts = (booster.model_to_string().encode() for booster in self.boosters)
        return [np.frombuffer(zlib.compress(text, 1), np.uint8).copy() for text in texts]

    @classmethod
    def from_state(cls, basis: Basis, state: list[Any], outputs: int) -> Self:
        texts = (zlib.decompress(packed.tobytes()).decode() for packed in state)
        return cls(basis, [lightgbm().Booster(model_str=text) for text in texts], outputs)


def settings_for(signal: float, codes: bool) -> dict[str, Any]:
    """Noisy labels bear out fewer leaves, and each row has less curvature to set against l2."""
    settings: dict[str, Any] = SETTINGS | (CODE_SETTINGS if codes else {})
    settings["num_leaves"] = max(4, round(settings["num_leaves"] * signal))
    settings["lambda_l2"] *= signal**2
    return settings


def _for_merged(settings: dict[str, Any], share: float) -> dict[str, Any]:
    """The same limits where only this share of the rows is left, with an average weight of 1."""
    weights = {key: settings[key] * share for key in ("lambda_l2", "cat_smooth", "cat_l2")}
    rows = {key: round(settings[key] * share) for key in ("min_data_in_leaf", "min_data_per_group")}
    # Leaving out merged rows at random would add far more noise than leaving out single ones.
    return settings | weights | rows | {"bagging_freq": 0}


@dataclass
class Stopping:
    """Ends the boosting when the held-out loss has stopped falling."""

    signal: float
    best: int = 0
    lowest: float = np.inf

    def checks(self) -> Iterator[int]:
        """The numbers of rounds after which to look."""
        for rounds in range(_ROUNDS_A_CHECK, _MOST_ROUNDS + 1, _ROUNDS_A_CHECK):
            yield rounds
            if rounds - self.best >= _PATIENCE * _ROUNDS_A_CHECK:
                return

    def improves(self, rounds: int, loss: float) -> bool:
        if loss < self.lowest * (1 - _PROGRESS * self.signal**3):
            self.lowest, self.best = loss, rounds
        return self.best == rounds


class _Fold:
    def __init__(
        self, fitted: "Dataset", held: "Dataset", sample: Sample, fold: int, settings: Any
    ) -> None:
        self.held = sample.folds == fold
        self._fitted, self._held = sample.take(~self.held).in_32_bits(), sample.take(self.held)
        self.booster = lightgbm().Booster(settings, fitted)
        self.booster.add_valid(held, "held out")
        self.scores = np.empty(0)
        """Of the held-out rows, until the next `boost`."""
        self.kept = 0
        """The rounds of its best model. LightGBM does not count those that found no split."""

    def boost(self) -> float:
        """Add some rounds, and return the loss of the held-out rows."""

        def slopes(scores: Any, _: Any) -> Any:
            return self._fitted.slopes(scores.reshape(len(scores), -1)).reshape(2, *scores.shape)

        def loss(scores: Any, _: Any) -> tuple[str, float, bool]:
            self.scores = scores.reshape(len(scores), -1)
            return "loss", self._held.total(self.scores), False

        for _ in range(_ROUNDS_A_CHECK):
            self.booster.update(fobj=slopes)
        return float(self.booster.eval_valid(loss)[0][2])


def _by_fold(data: "Dataset", folds: Ints) -> list[tuple["Dataset", "Dataset"]]:
    """The rows that each fold's model is fitted to, and those that it holds out."""
    masks = [folds == fold for fold in range(folds.max() + 1)]
    held = [_subset(data, mask) for mask in masks]
    fitted = held[::-1] if len(held) == 2 else [_subset(data, ~mask) for mask in masks]
    return list(zip(fitted, held, strict=True))


def _subset(data: "Dataset", rows: Any) -> "Dataset":
    subset = data.subset(np.flatnonzero(rows).tolist()).construct()
    # It has its own copy now, and these would keep several times as much in memory.
    subset.used_indices = subset.reference = None
    return subset


def _binned(basis: Basis, rows: Rows, bins: "Dataset") -> "Dataset":
    """LightGBM reads the rows a few at a time, so that they are never all copied."""

    class Batches(lightgbm().Sequence):  # type: ignore[misc]
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, some: slice) -> Floats:
            return _features(basis, rows.take(some).array(), training=True)

    data: Dataset = lightgbm().Dataset(Batches(), reference=bins, params=bins.params)
    return data.construct()


def _features(basis: Basis, inputs: Floats, training: bool) -> Floats:
    """The inputs, and for each code how common it is and its place in their order."""
    frequencies = [one.frequency(inputs, training).astype(inputs.dtype) for one in basis.codes]
    places = [inputs[:, one.slots[0]] for one in basis.codes]
    return np.column_stack([inputs, *frequencies, *places]) if places else inputs
