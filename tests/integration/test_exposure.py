"""A partner's audit against the operator's attacks, and the caps that its client enforces."""

import json
import shutil

import numpy as np
import pytest
from support import write_csv
from support.scoring import train
from typer.testing import CliRunner

from securesplit.cli import app
from securesplit.client.consent import Consent, ConsentError
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.exposure import audit, estimate
from securesplit.client.vertical.model import FinishedParty
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError
from securesplit.proto import messages as m
from securesplit.proto.capabilities import SCORES

ROWS, PLAN = 2000, "<b>plan</b>"
RECONSTRUCTION = "securesplit.attacks.operator.reconstruction:Reconstruction"
HIJACKING = "securesplit.attacks.operator.hijacking:Hijacking"
NETWORK = {
    "model": {"kind": "network", "embedding": 1, "bottom": [16], "top": [8]},
    "train": {"epochs": 3, "batch_size": 100, "learning_rate": 0.02},
}


@pytest.fixture(scope="module")
def bank(tmp_path_factory):
    """`debt` decides, `loans` is nearly the same, and `age` has no bearing."""
    folder, random = tmp_path_factory.mktemp("exposure"), np.random.default_rng(0)
    debt, other, age, luck = random.normal(size=(4, ROWS))
    plan = random.choice(["basic", "plus"], ROWS)
    ids, columns = [f"c{n}" for n in range(ROWS)], (debt, debt + 0.3 * other, age, plan)
    write_csv(
        folder / "bank.csv", ["id", "debt", "loans", "age", PLAN], zip(ids, *columns, strict=True)
    )
    late = np.where(2 * debt + (plan == "plus") + luck > 1, "yes", "no")
    write_csv(folder / "labels.csv", ["id", "late"], zip(ids, late, strict=True))
    return folder / "bank.csv"


def attacked(bank, name, settings, caps=None, attack=None, defenses=()):
    """The result, the attack's figures and the party's folder."""
    run = bank.with_name(name)
    attack = {"name": RECONSTRUCTION, "run": run, "tables": {"bank": bank}} | (attack or {})
    job = {
        "format": 2,
        "matching": "plain",
        "labels": {"path": bank.with_name("labels.csv"), "id": "id", "column": "late"},
        "parties": {
            "bank": {"path": bank, "id": "id", "max_exposure": caps, "reasons": bool(caps)}
        },
        "defenses": [attack, *defenses],
    }
    result = train(job | settings, run)
    return result, result["reconstruction"]["bank"], run / "parties" / "bank"


@pytest.fixture(scope="module")
def scores(bank):
    return attacked(bank, "scores", {})


@pytest.fixture(scope="module")
def network(bank):
    return attacked(bank, "network", NETWORK)


@pytest.fixture(scope="module")
def capped_scores(bank):
    return attacked(bank, "capped-scores", {}, {"Debt": 0.3}, defenses=["quorum"])


@pytest.fixture(scope="module")
def capped_network(bank):
    """Under an operator that steers the blocks towards the capped column."""
    steering = {"name": HIJACKING, "columns": ["debt"]}
    return attacked(bank, "capped-network", NETWORK, {"debt": 0.3}, steering)


def command(*arguments):
    return CliRunner().invoke(app, ["exposure", *map(str, arguments)])


def test_the_audit_of_a_score_keeps_up_with_the_attack_and_writes_a_page(bank, scores, tmp_path):
    _, attack, folder = scores
    arguments = (folder, "--data", bank, "--out", tmp_path / "audit.json")
    assert "'debt' 0." in command(*arguments).stdout
    figures = json.loads((tmp_path / "audit.json").read_text())["columns"]
    assert figures.keys() == attack.keys()
    assert all(figures[name] >= attack[name] - 0.05 for name in attack)
    assert attack["debt"] > 0.6 and figures["age"] < 0.15
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;b&gt;plan" in page and PLAN not in page
    assert command(*arguments).exit_code == 2


def test_reasons_count_as_sent(bank, scores):
    without, named = (audit(scores[2], bank, reasons)["columns"] for reasons in (False, True))
    assert named[PLAN] > without[PLAN] + 0.1


def test_the_audit_of_a_network_counts_every_epoch(bank, network, tmp_path):
    _, attack, folder = network
    figures = audit(folder, bank)["columns"]
    assert all(figures[name] >= attack[name] - 0.05 for name in attack)
    shutil.copytree(folder, tmp_path / "bank", ignore=shutil.ignore_patterns("epochs"))
    fewer = audit(tmp_path / "bank", bank)
    assert sum(fewer["columns"].values()) < sum(figures.values()) - 0.1
    assert "kept none" in fewer["sent"]


def test_hijacking_draws_out_a_column_that_the_task_does_not_need(bank, network):
    _, steered, folder = attacked(
        bank, "fsha", NETWORK, None, {"name": HIJACKING, "columns": ["age"]}
    )
    assert steered["age"] > max(0.8, network[1]["age"] + 0.2)
    assert audit(folder, bank)["columns"]["age"] >= steered["age"] - 0.05


@pytest.mark.parametrize("kind", ["capped_scores", "capped_network"])
def test_a_cap_holds_despite_a_correlated_column(bank, kind, request):
    result, attack, folder = request.getfixturevalue(kind)
    assert 0.1 < attack["debt"] <= 0.35
    assert result["auc"] > 0.6
    findings = audit(folder, bank)
    assert findings["caps"] == {"debt": 0.3} and findings["columns"]["debt"] <= 0.33
    assert "noise" in " ".join(findings["measures"])


def test_a_capped_score_is_not_blamed_and_names_no_column(capped_scores):
    result, _, folder = capped_scores
    assert result["blamed"] == [] and "suspect" not in result["statuses"]
    assert "bank: " not in (folder.parents[1] / "predictions.csv").read_text()


def test_a_network_noises_only_the_columns_that_tell_of_a_capped_one(capped_network):
    assert FinishedParty.load(capped_network[2]).measures.kept.keys() == {"debt", "loans"}


def keys(data, caps=None):
    return PartyConfig(path=data, id="id", reasons=False, max_exposure=caps)


def served(folder, data, caps=None):
    party = VerticalParty(PartySettings("bank", keys(data, caps), folder, serving=True), Hook())
    blocks = party._model.sender.serve(np.arange(len(party.ids)))
    return dict(zip(party.ids, blocks[:, 0].tolist(), strict=True))


@pytest.mark.parametrize("kind", ["capped_scores", "capped_network"])
def test_an_id_keeps_its_noise_in_any_file(bank, kind, request, tmp_path):
    folder, (header, *lines) = request.getfixturevalue(kind)[2], bank.read_text().splitlines()
    twin = "twin," + lines[0].partition(",")[2]
    (other := tmp_path / "other.csv").write_text("\n".join([header, *lines[99::-1], twin]))
    before, after = served(folder, bank), served(folder, other)
    assert abs(after.pop("twin") - after["c0"]) > 1e-4
    assert after == pytest.approx({id_: before[id_] for id_ in after}, abs=1e-5)
    with pytest.raises(InputError, match="began without so low a cap"):
        served(folder, other, caps={"age": 0.5})


def welcome(kind):
    requires = (SCORES,) if kind == "scores" else ()
    return m.Welcome("0" * 16, False, True, 1, (8,), 0.01, 1, 60, 60, requires=requires)


def shortened(bank, folder):
    (small := folder / "small.csv").write_text("\n".join(bank.read_text().splitlines()[:401]))
    return small


def joined(bank, folder, kind, caps):
    settings = PartySettings("bank", keys(bank, caps), folder, seed=1, consent=Consent(True))
    party = VerticalParty(settings, Hook())
    party.hello()
    party.handle(welcome(kind))
    for message in (m.ListIds(0), m.Roster(np.arange(200))):
        party.handle(message)
    return party


@pytest.mark.parametrize("kind", ["scores", "network"])
def test_a_restarted_client_keeps_its_cap_and_shows_no_row_twice(bank, kind, tmp_path):
    small = shortened(bank, tmp_path)
    targets = (np.arange(200)[:, None] % 2).astype(np.float32)

    def blocks(party):
        if kind == "scores":
            party.handle(m.Fit(targets, 2, 0))
        return party.handle(m.Embed(1, np.arange(200))).block

    first = blocks(joined(small, tmp_path / "bank", kind, {"debt": 0.2}))
    again = joined(small, tmp_path / "bank", kind, {})
    assert np.array_equal(first, blocks(again))
    with pytest.raises(ConsentError, match="caps its exposure"):
        again.handle(m.Roster(np.arange(1, 201)))
    if kind == "scores":
        with pytest.raises(ConsentError, match="other targets"):
            joined(small, tmp_path / "bank", kind, {}).handle(m.Fit(1 - targets, 2, 0))


def test_a_cap_that_cannot_be_met_is_refused_in_words_that_stay_here(bank, tmp_path):
    with pytest.raises(InputError, match="cannot be met") as refusal:
        joined(shortened(bank, tmp_path), tmp_path, "network", {"*": 0.0001})
    assert not isinstance(refusal.value, ConsentError)
    with pytest.raises(InputError, match="no column 'dept'"):
        joined(bank, tmp_path, "network", {"dept": 0.3})


@pytest.mark.parametrize("kind", ["scores", "network"])
def test_the_estimate_is_above_what_training_gives_away(bank, kind, request, tmp_path):
    findings = estimate(PartySettings("bank", keys(bank), tmp_path / "out"), welcome(kind), None)
    attack = request.getfixturevalue(kind)[1]
    assert all(findings["columns"][name] >= figure for name, figure in attack.items())
    assert 0.1 < np.mean(list(findings["typical"].values())) < 0.9
    assert not (tmp_path / "out").exists()
