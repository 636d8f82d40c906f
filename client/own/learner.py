"""A party's own module as the learner of its score: one copy for each fold, as `Scorer` has."""

import functools
import itertools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import scipy
import torch
from torch import Tensor

from securesplit.client.own.bottom import own_bottom
from securesplit.core.config.job import Device
from securesplit.core.config.model_names import Builder, bare
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import Features
from securesplit.core.models.networks import choose_device, copy_of_weights
from securesplit.core.models.own import OwnModule, backward, learning, load_weights, optimizer_for
from securesplit.core.scores.objective import Floats, Ints, Objective
from securesplit.core.scores.scorer import FOLDS
from securesplit.core.seeds import derive_seed, generator
from securesplit.core.storage import State

log = logging.getLogger(__name__)

_MAX_EPOCHS, _PATIENCE, _SAMPLE_ROWS = 50, 4, 4
_STEPS_AN_EPOCH, _BATCH_ROWS = 80, (32, 1024)
# Early stopping has rows of its own, since a fold's model may see nothing of the fold's targets.
_WATCHED_SHARE = 0.15


class ModuleScorer:
    """The part of `Scorer`'s interface that a party's model uses. It names no columns."""

    def __init__(self, modules: list[OwnModule], start: Floats, device: torch.device) -> None:
        self._modules, self._start, self._device = modules, start, device

    def scores(self, inputs: Any, rows: Ints | None = None) -> Floats:
        inputs = inputs if rows is None else inputs[rows]
        return self._scores(np.mean([self._outputs(one, inputs) for one in self._modules], 0))

    def by_fold(self, inputs: Any, folds: Ints) -> Floats:
        outputs = np.zeros((len(folds), len(self._start)))
        for fold, module in enumerate(self._modules):
            outputs[folds == fold] = self._outputs(module, inputs[folds == fold])
        return self._scores(outputs)

    @torch.no_grad()
    def _outputs(self, module: OwnModule, inputs: Any) -> Floats:
        return _array(module(torch.from_numpy(inputs).to(self._device)))

    def _scores(self, outputs: Floats) -> Floats:
        scores = outputs + self._start
        return np.asarray(scipy.special.log_softmax(scores, 1) if len(self._start) > 1 else scores)

    def state(self) -> State:
        return {"folds": [one.state_dict() for one in self._modules], "start": self._start}


class ModuleLearner:
    def __init__(
        self, build: Callable[[int], OwnModule], device: torch.device, learning_rate: float
    ) -> None:
        """`build` gives a new module for a seed."""
        self._build, self._device, self._learning_rate = build, device, learning_rate

    def fit(
        self, inputs: Any, targets: Floats, objective: Objective, seed: int, folds: Ints | None
    ) -> tuple[ModuleScorer, Floats]:
        """The scorer, and each row's score by a module that never saw its target."""
        if folds is None:
            folds = generator(seed, "folds").permutation(len(targets)) % FOLDS
        start, every = objective.start(targets, np.ones(len(targets))), torch.from_numpy(inputs)

        def judge(module: OwnModule, rows: Ints) -> tuple[Tensor, Floats, Floats]:
            outputs = module(every[rows].to(self._device))
            return outputs, *objective(_array(outputs) + start, targets[rows])[:2]

        seeds = [derive_seed(seed, "fold", fold) for fold in range(FOLDS)]
        _require_apart(modules := [*map(self._build, seeds)])
        for fold, module in enumerate(modules):
            epochs = self._train(module, judge, np.flatnonzero(folds != fold), seeds[fold])
            log.info("Fitted fold %d of %d, and kept epoch %d.", fold + 1, FOLDS, epochs)
        scorer = ModuleScorer(modules, start, self._device)
        return scorer, scorer.by_fold(inputs, folds)

    def _train(
        self,
        module: OwnModule,
        judge: Callable[[OwnModule, Ints], tuple[Tensor, Floats, Floats]],
        rows: Ints,
        seed: int,
    ) -> int:
        """`judge` gives the outputs, each row's loss and its gradient. Returns the best epoch."""
        random, steps = generator(seed, "order"), itertools.count()
        watched, trained = np.split(random.permutation(rows), [int(_WATCHED_SHARE * len(rows)) + 1])
        usual = int(np.clip(len(trained) // _STEPS_AN_EPOCH, *_BATCH_ROWS))
        size, optimizer = (
            _setting(module, "batch_size", usual),
            optimizer_for(module, self._learning_rate),
        )
        lowest, best_epoch, best = np.inf, 0, copy_of_weights(module)
        for epoch in range(1, _setting(module, "max_epochs", _MAX_EPOCHS) + 1):
            random.shuffle(trained)
            for first in range(0, len(trained), size):
                with learning(module, next(steps)):
                    outputs, _, gradient = judge(module, trained[first : first + size])
                if outputs.requires_grad:
                    backward(module, (outputs * outputs.new_tensor(gradient)).sum(1).mean())
                optimizer.step()
            with torch.no_grad():
                loss = judge(module, watched)[1].mean()
            if not np.isfinite(loss) and not best_epoch:
                raise InputError(
                    f"The model '{bare(module.name)}' gave no finite scores. Scale its inputs, or "
                    "give it an optimizer with a lower learning rate."
                )
            if loss < lowest:
                lowest, best_epoch, best = loss, epoch, copy_of_weights(module)
            elif epoch - best_epoch >= _PATIENCE:
                break
        module.load_state_dict(best)
        return best_epoch

    def from_state(self, state: State) -> ModuleScorer:
        modules = [self._build(0) for _ in state["folds"]]
        for module, weights in zip(modules, state["folds"], strict=True):
            load_weights(module, weights)
        return ModuleScorer(modules, state["start"], self._device)


def learner_for(
    builder: Builder,
    features: Features,
    preprocessing: State,
    inputs: Any,
    outputs: int,
    device: Device,
    learning_rate: float,
) -> ModuleLearner:
    sample = torch.from_numpy(inputs[:_SAMPLE_ROWS]).to(choose_device(device))
    build = functools.partial(own_bottom, builder, features, preprocessing, sample, outputs)
    build(0)  # A wrong shape is refused before any label has come.
    return ModuleLearner(build, sample.device, learning_rate)


def _require_apart(modules: list[OwnModule]) -> None:
    first, second = ({w for w in one.parameters() if w.requires_grad} for one in modules[:2])
    if first & second:
        raise InputError(
            f"'{bare(modules[0].name)}' returned the same trainable weights twice, so one fold "
            "would learn another's labels. Have it build a new module each time."
        )


def _setting(module: OwnModule, name: str, default: int) -> int:
    if not isinstance(value := getattr(module.module, name, default), int) or value < 1:
        raise InputError(f"The {name} of '{bare(module.name)}' must be a whole number from 1.")
    return value


def _array(outputs: Tensor) -> Floats:
    return np.asarray(outputs.numpy(force=True), np.float64)
