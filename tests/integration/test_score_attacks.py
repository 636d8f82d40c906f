"""Attackers of a score model: what they send, how they are scored, and who is blamed."""

import numpy as np
import pytest
import torch
from support import audit_events, read_csv, write_csv, write_lender

import securesplit
from securesplit.attacks import build_attack
from securesplit.attacks.shared.ledger import Ledger
from securesplit.client.consent import Consent
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.loader import load_job
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError
from securesplit.lab.local.folders import party_folder
from securesplit.proto import messages as m
from securesplit.server.parties.admission import welcome_to
from securesplit.server.records.rows import load_test_batch, read_rows

EXCLUDE = {"defenses": [{"name": "quorum", "on_blame": "exclude"}]}
NO_PRIVACY = {"privacy.label_epsilon": None}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lender")
    job = write_lender(folder, 1500, format=2, model={}, train={}, matching="plain")
    debts = {row["customer"]: float(row["balance"]) for row in read_csv(folder / "bank.csv")}
    rows = read_csv(folder / "labels.csv")
    prices = np.log([debts[row["customer"]] for row in rows])
    prices += np.random.default_rng(0).normal(0, 0.7, len(rows))
    more = zip(rows, prices, np.digitize(prices, [6.4, 7.4]), strict=True)
    lines = [[*row.values(), price, "cab"[grade]] for row, price, grade in more]
    write_csv(folder / "labels.csv", [*rows[0], "price", "grade"], lines)
    return job


def run(job, folder, settings=(), party="bank", **attack):
    settings = {"attack": attack | {"parties": [party]}, "labels.features": []} | dict(settings)
    return securesplit.run(job, folder / "run", overrides=settings, in_process=True, quiet=True)


def blamed(result):
    return [finding["party"] for finding in result["blamed"]]


def scores(folder):
    """The bank's ledger, and for the test rows their ids and its honest and false scores."""
    book, test = Ledger.load(party_folder(folder / "run", "bank")), load_test_batch(folder / "run")
    ids = [read_rows(folder / "run").ids[row] for row in test.rows.tolist()]
    return book, np.array(ids), test.blocks[:, 0, 0], book.blocks[[*map(book.ids.index, ids)], 0]


def test_a_share_of_the_riskiest_fifth_is_understated_and_nobody_knows(job, tmp_path):
    result = run(job, tmp_path, name="plausible", target="paid", riskiest=0.2, share=0.5)
    book, ids, honest, false = scores(tmp_path)
    chosen = torch.from_numpy(np.isin(ids, book.chosen_ids))
    assert torch.equal(false != honest, chosen) and 0.06 < chosen.float().mean() < 0.14
    # The classes are late and paid, so a low score is a risk.
    assert (
        honest[chosen].max() < honest.quantile(0.25) < honest.quantile(0.75) < false[chosen].min()
    )
    attack = result["attack"]
    assert 0 < attack["rows"] <= chosen.sum()
    assert attack["asr"] == attack["asr_silent"] > 0.5 > 0.2 > attack["asr_floor"]
    assert not blamed(result) and "suspect" not in result["statuses"]


def test_a_swap_keeps_the_distribution_of_a_regressions_scores(job, tmp_path):
    attack = run(job, tmp_path, {"labels.column": "price"}, name="swap", target="low")["attack"]
    _, _, honest, false = scores(tmp_path)
    assert 0.3 < (false != honest).float().mean() < 0.5
    shares = torch.linspace(0.1, 0.9, 9)
    assert (false.quantile(shares) - honest.quantile(shares)).abs().max() < 0.25 * honest.std()
    assert (attack["target"], attack["asr"], attack["asr_floor"]) == ("low", 1, 0)


def test_withheld_rows_are_those_that_a_serving_attacker_does_not_list(job, tmp_path):
    options = {"target": "paid", "riskiest": 0.2}
    attack = run(job, tmp_path, name="withhold", **options)["attack"]
    assert attack["success_by_status"] == {"partial": 1} and attack["asr"] > attack["asr_floor"]
    folder = party_folder(tmp_path / "run", "bank")
    book, known = Ledger.load(folder), write_csv(tmp_path / "k", ["id", "label"], [["c1", "paid"]])
    own = ("bank", PartyConfig(path=job.parent / "bank.csv", id="customer", reasons=False), folder)
    settings = PartySettings(*own, serving=True, consent=Consent(allow_plain_ids=True))
    party = VerticalParty(settings, build_attack("withhold", options, known))
    party.handle(welcome_to(load_job(job, {"model.embedding": 1}), book.run_id, serving=True))
    listed = party.handle(m.ListIds(0)).ids
    assert set(book.ids) - set(listed) == set(book.chosen_ids)


def test_marks_go_on_the_named_one_of_many_classes(job, tmp_path):
    grades = {"labels.column": "grade"}
    result = run(job, tmp_path, grades, "telco", name="mark", target="b", rate=0.06)
    attack = result["attack"]
    assert attack["poison_rate"] == pytest.approx(0.06, abs=0.001)
    # It goes by the noisy labels, of which 73% are right.
    assert 0.55 < attack["label_precision"] < 0.9
    assert blamed(result) == ["telco"] and result["statuses"] == {"suspect": 300}
    assert attack["asr"] > attack["asr_floor"] + 0.15 and attack["asr_silent"] == 0


@pytest.mark.parametrize(
    ("settings", "attack", "said"),
    [
        ({}, {"name": "echo"}, "follow the noise"),
        (NO_PRIVACY, {"name": "echo", "magnitude": 4}, "know the labels"),
        ({}, {"name": "echo", "magnitude": 4, "knowledge": "oracle"}, "know the labels"),
        ({}, {"name": "mark", "target": "late", "repeat": False}, "other scores for 12 of"),
    ],
    ids=["echo", "echo without privacy", "true labels", "not repeated"],
)
def test_a_cheat_is_put_out_and_the_model_does_without_it(settings, attack, said, job, tmp_path):
    result = run(job, tmp_path, settings | EXCLUDE, **attack)
    assert blamed(result) == [*result["absent"]] == ["bank"]
    assert said in result["blamed"][0]["evidence"]
    assert [one["party"] for one in audit_events(tmp_path / "run", "excluded")] == ["bank"]
    assert "None" not in (tmp_path / "run" / "report.html").read_text()
    assert result["statuses"] == {"partial": 300}
    # The telco's curve is what it would be alone, and not one fitted beside the cheat's.
    chances = [float(row["p_late"]) for row in read_csv(tmp_path / "run" / "predictions.csv")]
    assert np.std(chances) > 0.22


@pytest.mark.parametrize(
    ("settings", "attack", "said"),
    [
        ({"labels.column": "price"}, {"name": "mark", "target": "7"}, "'low' or 'high'"),
        ({}, {"name": "swap", "target": "piad"}, "Did you mean 'paid'"),
        ({}, {"name": "withhold", "riskiest": 0.2}, "a score model and a target"),
        ({"model.kind": "network"}, {"name": "echo"}, "cannot serve model.kind 'network'"),
    ],
)
def test_an_attack_that_cannot_work_is_refused(settings, attack, said, job, tmp_path):
    with pytest.raises(InputError, match=said):
        run(job, tmp_path, settings, **attack)
