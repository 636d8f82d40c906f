"""Jobs whose parties and server bring their own modules."""

import shutil
import sys

import pytest
import torch
from support import ROOT, read_csv, write_lender
from support.deployment import weights

import securesplit
from securesplit import InputError, RunError
from securesplit.client.hook import Hook
from securesplit.client.vertical.exposure import audit
from securesplit.client.vertical.model import FinishedParty
from securesplit.core.config import model_names
from securesplit.core.config.loader import load_job
from securesplit.lab.local.in_process import train_in_process
from securesplit.server.model import ServerModel
from securesplit.server.report.page import write_report

OWN = {
    "format": 2,
    "matching": "plain",
    "parties.bank.model": "mine:with_optimizer",
    "parties.telco.model": "mine:Awkward",
    "model.top": "mine:Awkward",
    "train": {"max_epochs": 12, "patience": 1, "batch_size": 43, "learning_rate": 0.02},
    "defenses": ["quorum", "label-protection", "mp"],
    "recovery.checkpoint_steps": 7,
}


def job_in(folder):
    job = write_lender(folder)
    shutil.copy(ROOT / "tests/support/own_models.py", folder / "mine.py")
    return job


def train(job, out, settings):
    return securesplit.run(job, out, overrides=settings, in_process=True, quiet=True)


def files(folder):
    return {name: folder / f"{name}.csv" for name in ("labels", "bank", "telco")}


def assert_serves_what_it_tested(folder, run, **more):
    served = {row.id: row for row in securesplit.predict(run, files(folder), **more)}
    for row in read_csv(run / "predictions.csv"):
        answer = served[row["id"]]
        assert (answer.prediction, answer.status) == (row["prediction"], row["status"])
        assert answer.probability == pytest.approx(float(row["probability"]), abs=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    return folder, train(job_in(folder), folder / "run", OWN)


def test_modules_with_batch_norm_and_dropout_serve_the_answers_that_they_tested(trained):
    folder, result = trained
    assert result["auc"] > 0.8
    assert_serves_what_it_tested(folder, folder / "run")


def test_every_side_ends_with_its_best_epoch(trained):
    folder, result = trained
    kept = result["epochs"]["kept"] * result["steps"] // result["epochs"]["run"]
    assert kept < result["steps"]
    for name in ("bank", "telco"):
        stored = FinishedParty.load(folder / "run/parties" / name).weights
        assert stored["module.norm.num_batches_tracked"] == kept
        assert stored["module.twice.weight"].equal(stored["module.again.weight"])


class Fails(Hook):
    def train(self, rows, step, epoch):
        block = super().train(rows, step, epoch)
        if step == 9:  # Within the first epoch, so that it bears on whichever is the best.
            raise KeyboardInterrupt
        return block


def test_a_resumed_run_ends_with_the_same_weights(trained):
    folder, _ = trained
    job = load_job(folder / "job.yaml", OWN)
    with pytest.raises((KeyboardInterrupt, RunError)):
        train_in_process(job, folder / "again", {"telco": Fails()})
    changed = load_job(folder / "job.yaml", OWN | {"parties.bank.model": "mine:small"})
    with pytest.raises(InputError, match="began with the model 'mine:with_optimizer'"):
        train_in_process(changed, folder / "again", {})
    train_in_process(job, folder / "again", {})
    assert torch.equal(weights(folder / "again"), weights(folder / "run"))


def test_a_run_from_someone_else_imports_nothing_until_its_code_is_named(
    trained, tmp_path, monkeypatch
):
    folder, _ = trained
    run, imported = folder / "run", []
    monkeypatch.setattr(model_names, "_trusted_here", set())
    ServerModel.load(run)  # By the record of an earlier process.

    monkeypatch.setattr(model_names, "_trusted_here", set())
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(model_names, "_imported", lambda *what: imported.append(what))
        with pytest.raises(InputError, match=r"built by 'mine:Awkward'.*--model labels="):
            securesplit.predict(run, files(folder))
        with pytest.raises(InputError, match="built by 'mine:with_optimizer'"):
            audit(run / "parties/bank", folder / "bank.csv")
        write_report(run)
    assert imported == []

    moved = {"labels": "Awkward", "telco": "Awkward", "bank": "with_optimizer"}
    models = {side: f"support.own_models:{name}" for side, name in moved.items()}
    assert_serves_what_it_tested(folder, run, models=models)
    found = audit(run / "parties/bank", folder / "bank.csv", given=models["bank"])
    assert found["columns"]["balance"] > 0.5
    with pytest.raises(InputError, match="does not fit what was stored"):
        securesplit.predict(run, files(folder), models=models | {"bank": "torch.nn:Linear"})


@pytest.mark.parametrize(
    ("key", "wanted"), [("parties.bank.model", r"\(3, 8\)"), ("model.top", r"\(3, 2\)")]
)
def test_a_wrong_shape_is_refused_before_training(key, wanted, tmp_path):
    with pytest.raises(InputError, match=f"'mine:too_wide' .* must give floats of shape {wanted}"):
        train(job_in(tmp_path), tmp_path / "run", {key: "mine:too_wide", "matching": "plain"})
    assert not (tmp_path / "run").exists()


def test_a_module_learns_a_score_from_noisy_labels(tmp_path):
    settings = {"format": 2, "model": {"kind": "scores"}, "train": {"learning_rate": 0.01}}
    settings |= {f"parties.{name}.model": "mine:small" for name in ("bank", "telco")}
    result = train(job_in(tmp_path), tmp_path / "run", settings | {"matching": "plain"})
    assert result["privacy"]["label_epsilon"] == 1 and result["auc"] > 0.85
    assert len(FinishedParty.load(tmp_path / "run/parties/bank").weights["folds"]) == 5
    assert_serves_what_it_tested(tmp_path, tmp_path / "run")


def test_a_defense_that_needs_a_perceptron_refuses_an_own_top(tmp_path):
    with pytest.raises(InputError, match="'anp' needs the built-in top"):
        train(job_in(tmp_path), tmp_path / "run", {"model.top": "mine:small", "defenses": ["anp"]})


@pytest.fixture(autouse=True)
def _same_path_afterwards(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
