"""Score models with partners that drop out or change their answers, and with awkward labels."""

import json

import pytest
from support import read_csv, write_csv
from support.scoring import train, write_applicants
from typer.testing import CliRunner

from securesplit import InputError
from securesplit.cli import app
from securesplit.client.vertical.party import VerticalParty
from securesplit.core import limits
from securesplit.proto import messages as m
from securesplit.server.parties.link import MemoryLink

BANK = {"parties": {"bank": {"path": "bank.csv", "id": "id"}}}


@pytest.fixture
def job(tmp_path):
    return write_applicants(tmp_path, 300)


@pytest.fixture
def telco_answers(monkeypatch):
    """Sets what telco makes of a request and its honest answer."""
    handle = VerticalParty.handle

    def replace(change):
        def changed(party, request):
            answer = handle(party, request)
            return change(request, answer) if party.name == "telco" else answer

        monkeypatch.setattr(VerticalParty, "handle", changed)

    return replace


def chances(run):
    return [float(row["p_yes"]) for row in read_csv(run / "predictions.csv")]


def test_a_partner_lost_after_the_fit_leaves_the_model_of_the_others(job, telco_answers, tmp_path):
    telco_answers(lambda request, answer: None if isinstance(request, m.Finish) else answer)
    settings = {"recovery.policy": "continue", "privacy.label_epsilon": None}
    assert list(train(job, tmp_path / "lost", settings)["absent"]) == ["telco"]
    train(job, tmp_path / "fresh", settings | BANK)
    assert chances(tmp_path / "lost") == pytest.approx(chances(tmp_path / "fresh"), abs=0.01)


def test_a_refit_keeps_a_partner_blamed_and_is_not_resumed_as_a_run(job, telco_answers, tmp_path):
    def two_faced(request, answer):
        later = isinstance(request, m.Embed) and not request.training
        return m.Embedding(answer.ticket, answer.block + 1) if later else answer

    telco_answers(two_faced)
    first, second = tmp_path / "first", tmp_path / "second"
    blamed = train(job, first)["blamed"]
    assert [one["party"] for one in blamed] == ["telco"]
    assert CliRunner().invoke(app, ["refit", str(first), "--out", str(second)]).exit_code == 0
    assert json.loads((second / "result.json").read_text())["blamed"] == blamed
    assert read_csv(second / "predictions.csv") == read_csv(first / "predictions.csv")
    # Its rows are numbered by the stored scores, and would be other people's to a real client.
    with pytest.raises(InputError, match="began as a refit"):
        train(job, second, resume=True)


def test_warnings_name_test_rows_of_one_class_and_a_rate_that_ties_rule_out(job, tmp_path):
    rows = read_csv(tmp_path / "labels.csv")
    marked = [
        (row["id"], row["default"], "test" if n % 2 and row["default"] == "no" else "")
        for n, row in enumerate(rows)
    ]
    write_csv(tmp_path / "labels.csv", ["id", "default", "part"], marked)
    settings = {"labels.features": [], "train.test_column": "part", "privacy.label_epsilon": None}
    rule = {"decision": {"rate": 0.01, "max_influence": 0.01}}
    warnings = " ".join(train(job, tmp_path / "run", BANK | settings | rule)["warnings"])
    assert "test rows are all of one class" in warnings and "decision.rate is 1" in warnings


def test_a_long_table_gets_longer_to_be_encoded_and_saved(job, monkeypatch, tmp_path):
    ask, allowed = MemoryLink.ask, {}

    def noting(link, messages, seconds, size):
        allowed[type(messages[-1])] = seconds
        return ask(link, messages, seconds, size)

    monkeypatch.setattr(MemoryLink, "ask", noting)
    monkeypatch.setattr(limits, "ROWS_A_STEP", 30)
    result = train(job, tmp_path / "run", BANK | {"recovery.step_seconds": 30})
    rows = sum(result["rows"][split] for split in ("train", "validation", "test"))
    assert allowed[m.Roster] == allowed[m.Finish] == pytest.approx(rows)
    assert allowed[m.Checkpoint] == 30 < rows
