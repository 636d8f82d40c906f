import numpy as np
import pytest
import torch
from support.own_models import small

from securesplit import InputError
from securesplit.client.own.learner import ModuleLearner
from securesplit.core.config.model_names import Builder
from securesplit.core.models.own import OwnModule
from securesplit.core.scores.objective import Objective

INPUTS = np.random.default_rng(0).normal(size=(200, 3)).astype(np.float32)
FOLDS = np.arange(200) % 5


def fit(targets, objective, build=small):
    def module(seed):
        return OwnModule(Builder("a:b", build), torch.from_numpy(INPUTS), objective.outputs, seed)

    return ModuleLearner(module, torch.device("cpu"), 0.03).fit(
        INPUTS, targets, objective, 1, FOLDS
    )


@pytest.mark.parametrize("classes", [0, 3])
def test_a_rows_score_is_learnt_without_the_targets_of_its_fold(classes):
    targets = (INPUTS.argmax(1) if classes else INPUTS[:, 0]).astype(float)
    shuffled = targets.copy()
    shuffled[FOLDS == 0] = targets[FOLDS == 0][::-1]
    one, other = (fit(some, Objective(classes))[1] for some in (targets, shuffled))
    assert np.corrcoef(one[:, 0], INPUTS[:, 0])[0, 1] > 0.7
    assert np.allclose(one[FOLDS == 0], other[FOLDS == 0], atol=1e-5)
    assert not np.allclose(one[FOLDS == 1], other[FOLDS == 1], atol=1e-2)


def test_folds_may_not_share_weights_that_learn():
    shared = small(3, 1)
    with pytest.raises(InputError, match="a new module each time"):
        fit(INPUTS[:, 0].astype(float), Objective(0), lambda *_: shared)
