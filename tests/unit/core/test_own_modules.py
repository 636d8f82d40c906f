"""A user's module: how it is found, checked and made repeatable."""

import random
import sys

import numpy as np
import pytest
import torch
from support.own_models import Awkward, too_wide
from torch import nn
from torch.utils.data import TensorDataset

from securesplit import InputError, Party
from securesplit.client.own.dataset import Batches, DatasetFeatures
from securesplit.core.config.loader import load_job
from securesplit.core.config.model_names import Builder, anchored, named_builder
from securesplit.core.models.own import OwnModule, learning, optimizer_for

ROWS = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
LABELS = {"path": "labels.csv", "id": "id", "column": "y"}


def own(build, rows=ROWS, outputs=2, front=None):
    return OwnModule(Builder("mine:build", build), rows, outputs, 7, front)


def test_a_step_repeats_exactly_and_counts_only_once_it_is_taken():
    module = own(Awkward)
    optimizer, outputs = optimizer_for(module, 0.01), []
    for step in (1, 1, 2):
        with learning(module, step):
            outputs.append(module(ROWS))
    assert outputs[0].equal(outputs[1]) and not outputs[0].equal(outputs[2])
    assert module.module.norm.num_batches_tracked == 0
    optimizer.step()
    assert module.module.norm.num_batches_tracked == 1
    with learning(module, 3):
        assert module(ROWS[:1]).shape == (1, 2)


def test_the_programs_own_random_numbers_are_left_alone():
    def draws(between):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        between()
        return torch.rand(1).item(), random.random(), np.random.rand()

    assert draws(lambda: own(Awkward)) == draws(lambda: None)


def broken(inputs, outputs):
    return nn.Linear(inputs, undefined)  # noqa: F821


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (too_wide, r"shape \(3, 3\) for 3 rows, and must give floats of shape \(3, 2\)"),
        (lambda i, o: nn.LSTM(i, o), r"gave a tuple for 3 rows"),
        (lambda i, o: None, "returned a NoneType. Return a torch.nn.Module"),
        (lambda i, o: nn.Linear(i + 1, o), "failed on a batch:\nRuntimeError: mat1"),
        (broken, r"(?s)as it was built.*test_own_modules.py\", line \d+, in broken.*NameError"),
    ],
)
def test_a_wrong_model_is_refused_with_the_cause(build, message):
    with pytest.raises(InputError, match=message):
        own(build)


def test_modules_of_one_name_are_each_found_in_their_own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / f"beside_{folder}.py").write_text(f"NAME = '{folder}'")
        code = f"from beside_{folder} import NAME\ndef build(inputs, outputs): return NAME"
        (tmp_path / folder / "random.py").write_text(code)
    names = [anchored("random:build", tmp_path / "a"), anchored("b/random.py:build", tmp_path)]
    assert [named_builder(name).build(1, 1) for name in names] == ["a", "b"]
    assert sys.modules["random"] is random
    with pytest.raises(InputError, match="has no function 'other'"):
        named_builder(anchored("random:other", tmp_path / "a"))
    with pytest.raises(InputError, match="There is no module 'nowhere'"):
        named_builder(anchored("nowhere:build", tmp_path))


@pytest.mark.parametrize(
    ("party", "model", "kind"),
    [
        ({}, {}, "scores"),
        ({"model": "mine:build"}, {}, "network"),
        ({}, {"top": "mine:top"}, "network"),
        ({"model": "mine:build"}, {"kind": "scores"}, "scores"),
    ],
)
def test_an_own_model_makes_a_network_the_default(party, model, kind):
    job = {"format": 2, "labels": LABELS, "parties": {"lab": party}, "model": model}
    assert load_job(job).model.kind == kind


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"labels": LABELS, "parties": {"lab": {"model": "mine"}}}, "as 'module:function'"),
        ({"labels": LABELS, "model": {"top": "mine:top", "kind": "scores"}}, "is a sum"),
        ({"mode": "splitfed", "parties": {"lab": {"model": "a:b"}}}, "no 'parties.lab.model'"),
        ({"mode": "u-shaped", "model": {"top": "mine:top"}}, "vertical mode"),
    ],
)
def test_a_job_that_cannot_have_the_model_is_refused(keys, message):
    with pytest.raises(InputError, match=message):
        load_job({"parties": {"lab": {}}, **keys})


@pytest.mark.parametrize(
    ("data", "inputs", "batch"),
    [
        (np.eye(3), 3, torch.eye(3)[[2, 0]]),
        (torch.ones(3, 2, 5, dtype=torch.uint8), (2, 5), torch.ones(2, 2, 5, dtype=torch.uint8)),
        ([[1, 2], [3, 4], [5, 6]], 2, torch.tensor([[5, 6], [1, 2]])),
        (TensorDataset(torch.eye(3)), 3, (torch.eye(3)[[2, 0]],)),
        ([{"size": n} for n in range(3)], {"size": ()}, {"size": torch.tensor([2, 0])}),
        (["a", "b", "c"], None, ["c", "a"]),
    ],
)
def test_own_rows_reach_the_module_as_they_are(data, inputs, batch):
    batches = Batches(DatasetFeatures(data, np.arange(3)))
    assert batches.outputs == inputs
    assert repr(batches(torch.tensor([[2], [0]]))) == repr(batch)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"data": ROWS, "model": Awkward}, "Give `ids`"),
        ({"data": ROWS, "ids": range(20)}, "give `model` too"),
        ({"data": ROWS, "ids": range(19), "model": Awkward}, "20 rows and `ids` 19"),
        ({"data": ROWS[:2], "ids": [1, "1"], "model": Awkward}, r"ids\[0\] and ids\[1\]"),
        ({"data": ROWS[:1], "ids": [1.5], "model": Awkward}, "is a float"),
        ({"data": "a.csv", "max_exposur": 0.3}, "Did you mean 'max_exposure'"),
        ({"data": "a.csv", "max_ids": -1}, "'max_ids'"),
        ({}, "no data"),
    ],
)
def test_a_party_with_wrong_arguments_is_refused_at_once(given, message, tmp_path):
    with pytest.raises(InputError, match=message):
        Party(**given, out=tmp_path)
