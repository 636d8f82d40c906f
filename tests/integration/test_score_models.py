"""Score models and format 2, from a user's files to explained predictions."""

import json
import math
import shutil

import numpy as np
import pytest
from support import free_address, read_csv, write_csv
from support.scoring import NETWORK, files_of, train, write_applicants
from typer.testing import CliRunner

import securesplit
from securesplit import InputError
from securesplit.cli import app
from securesplit.server.training.manifest import RunManifest
from securesplit.server.vertical.cohort import ChosenRows

PRICE, GRADE = {"labels.column": "price"}, {"labels.column": "grade"}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_applicants(tmp_path_factory.mktemp("applicants"))


@pytest.fixture(scope="module")
def runs(job):
    """Finished runs by their label column."""
    settings = {"default": {}, "price": PRICE, "grade": GRADE}
    return {name: train(job, job.with_name(name), one) for name, one in settings.items()}


def answers(job, run):
    return securesplit.predict(job.with_name(run), files_of(job))


def test_the_defaults_give_a_private_score_model_for_each_task(runs):
    assert [
        (run["kind"], run["task"], run["privacy"]["label_epsilon"]) for run in runs.values()
    ] == [
        ("scores", "classification", 1),
        ("scores", "regression", 1),
        ("scores", "classification", 1.69),
    ]
    assert runs["default"]["auc"] > 0.95 > 0.75 > runs["default"]["alone"]["auc"]
    assert runs["price"]["r2"] > 0.8 and runs["grade"]["accuracy"] > 0.75
    assert (runs["default"]["positive"], runs["default"]["drifting"]) == ("yes", [])
    assert "accuracy" not in runs["price"] and runs["price"]["mae"] < runs["price"]["rmse"] < 8


@pytest.mark.parametrize("run", ["default", "price", "grade"])
def test_contributions_add_up_to_the_result_and_predict_repeats_the_run(job, runs, run):
    rows = {row.id: row for row in answers(job, run)}
    for row in rows.values():
        chances = sorted(row.probabilities.values())
        result = row.prediction if run == "price" else row.probabilities.get("yes", row.probability)
        total = row.baseline + sum(row.contributions.values())
        if run == "default":
            assert 1 / (1 + math.exp(-total)) == pytest.approx(result)
        else:
            assert total == pytest.approx(math.log(chances[2] / chances[1]) if chances else result)
        assert row.low - 1e-9 <= result <= row.high + 1e-9
    for line in read_csv(job.with_name(run) / "predictions.csv"):
        row = rows[line["id"]]
        assert float(line["contribution_bank"]) == pytest.approx(
            row.contributions["bank"], abs=1e-6
        )
        assert (line["reasons"], line["status"]) == ("; ".join(row.reasons), row.status)
        assert ("probability" in line) == (run != "price")


def test_the_column_that_decides_is_the_first_reason_unless_its_party_withholds_names(
    job, tmp_path
):
    job = write_applicants(tmp_path)
    debts = {row["id"]: float(row["debt"]) for row in read_csv(tmp_path / "bank.csv")}
    rows = [
        (row["id"], row["age"], debts[row["id"]] > 0.5) for row in read_csv(tmp_path / "labels.csv")
    ]
    write_csv(tmp_path / "labels.csv", ["id", "age", "default"], rows)
    train(job, tmp_path / "run", {"parties.telco.reasons": False})
    reasons = [row.reasons for row in answers(job, "run")]
    assert np.mean([one[0].startswith("bank: debt") for one in reasons]) >= 0.95
    assert {one for row in reasons for one in row if "telco" in one} <= {"telco (+)", "telco (-)"}


@pytest.mark.parametrize("kind", [{}, NETWORK], ids=["scores", "network"])
def test_weights_and_a_rule_move_the_decisions_and_probabilities_stay_calibrated(
    job, kind, tmp_path
):
    settings = kind | {"labels.weight": "weight", "labels.positive": "No", "decision.rate": 0.3}
    result = train(job, tmp_path / "run", settings)
    labels = {row["id"]: row for row in read_csv(job.with_name("labels.csv"))}
    rows = securesplit.predict(tmp_path / "run", files_of(job))
    assert all(
        (row.prediction == "no") == (row.probabilities["no"] >= result["threshold"]) for row in rows
    )
    facts = [
        (r.prediction == "no", r.probabilities["no"], labels[r.id]["default"] == "no") for r in rows
    ]
    rate, said, true = np.average(facts, 0, [float(labels[row.id]["weight"]) for row in rows])
    assert rate == pytest.approx(0.3, abs=0.08) and said == pytest.approx(true, abs=0.04)


def test_a_network_learns_amounts_and_its_interval_holds_most_of_them(job, tmp_path):
    assert train(job, tmp_path / "run", NETWORK | PRICE)["r2"] > 0.75
    prices = {row["id"]: int(row["price"]) for row in read_csv(job.with_name("labels.csv"))}
    rows = read_csv(tmp_path / "run" / "predictions.csv")
    assert (
        0.8 < np.mean([float(r["low"]) <= prices[r["id"]] <= float(r["high"]) for r in rows]) < 0.98
    )


def test_baselines_and_a_cap_show_what_each_costs_on_the_same_rows(tmp_path):
    job = write_applicants(
        tmp_path, 500, privacy={"label_epsilon": 0.1}, decision={"max_influence": 0.3}
    )
    result = train(job, tmp_path / "run", baselines=True)
    found = {name: figures["auc"] for name, figures in result["baselines"].items()}
    assert set(found) == {"pooled", "unprotected", "no_label_privacy", "no_defenses", "network"}
    assert (
        found["pooled"] > 0.95 > found["no_label_privacy"] > found["no_defenses"] == result["auc"]
    )
    tested = [
        [row["id"] for row in read_csv(path)] for path in tmp_path.glob("run/**/predictions.csv")
    ]
    assert len(tested) == 5 and all(ids == tested[0] for ids in tested)
    rows = answers(job, "run")
    assert max(abs(row.contributions[party]) for row in rows for party in ("bank", "telco")) <= 0.3


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"labels.positive": "late"}, "the classes are 'no', 'yes'"),
        ({"decision.threshold": 30}, "between 0 and 1"),
        (GRADE | {"decision.rate": 0.1}, "decision.rate is for two classes"),
        (PRICE | {"labels.positive": "200"}, "the task is regression"),
        (GRADE | {"labels.task": "regression"}, "line 2: '.' in 'grade' is not a number"),
        ({"labels.weight": "age"}, "weight in 'age' is empty or negative"),
        ({"defenses": ["label-protection"]}, "cannot serve model.kind 'scores'"),
        (
            {"attack": {"name": "villain", "parties": ["bank"], "target": "no"}},
            "cannot serve model.kind",
        ),
    ],
)
def test_settings_that_do_not_fit_the_labels_are_refused(job, settings, words, tmp_path):
    with pytest.raises(InputError, match=words):
        train(job, tmp_path / "run", settings)
    assert not (tmp_path / "run").exists()


def refit(*arguments):
    return CliRunner().invoke(app, ["refit", *map(str, arguments)])


def test_a_refit_dials_no_database_that_only_the_folder_names(job, runs, tmp_path):
    first = shutil.copytree(job.with_name("default"), tmp_path / "handed-over")
    manifest = RunManifest[ChosenRows].load(first)
    where = {"database": f"postgresql://{free_address()}/x", "query": "select 1", "path": None}
    manifest.job["labels"] |= where | {"password_env": "HOME"}
    manifest.save(first)
    refused = refit(first, "--out", tmp_path / "less", "--without", "telco")
    assert refused.exit_code == 2 and "not read unless you name it" in refused.stderr


def test_a_refit_drops_or_adds_a_party_and_equals_a_fresh_run(job, runs, tmp_path):
    first = job.with_name("default")
    assert refit(first, "--out", tmp_path / "less", "--without", "telco").exit_code == 0
    train(job, tmp_path / "fresh", {"parties": {"bank": {"path": "bank.csv", "id": "id"}}})
    assert read_csv(tmp_path / "less/predictions.csv") == read_csv(
        tmp_path / "fresh/predictions.csv"
    )
    files = files_of(job, ("labels", "bank"))
    assert securesplit.predict(tmp_path / "less", files) == securesplit.predict(
        tmp_path / "fresh", files
    )
    assert refit(tmp_path / "less", "--out", tmp_path / "more", "--job", job).exit_code == 0
    assert read_csv(tmp_path / "more/predictions.csv") == read_csv(first / "predictions.csv")
    assert (
        refit(first, "--out", tmp_path / "rate", "--set", "decision.threshold=0.1").exit_code == 0
    )
    assert json.loads((tmp_path / "rate/result.json").read_text())["threshold"] == 0.1


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--without=telko"], "Did you mean 'telco'"),
        (["--without=telco", "--without=bank"], "No party would be left"),
        (["--set=privacy.label_epsilon=4"], "'privacy' in the job changed"),
        (["--set=labels.column=grade"], "the label file changed"),
    ],
)
def test_a_refit_that_cannot_work_is_refused(job, runs, flags, words, tmp_path):
    done = refit(job.with_name("default"), "--out", tmp_path / "new", *flags)
    assert done.exit_code == 2 and words in done.stderr and not (tmp_path / "new").exists()
