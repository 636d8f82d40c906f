"""The interceptor chain, with defenses written as a user would write them."""

from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from support import audit_events, read_csv, write_lender

import securesplit
from securesplit import InputError
from securesplit.client.hook import Hook
from securesplit.client.vertical.model import FinishedParty
from securesplit.core.config.job import ModelConfig, PluginConfig
from securesplit.core.models import TopModel
from securesplit.core.models.networks import bottom_model
from securesplit.core.options import Options
from securesplit.defenses import DEFENSES, Batch, Defense, Setup, Verdict
from securesplit.defenses.chain import Chain


class DistrustOptions(Options):
    party: int


class Distrust(Defense):
    options_type = DistrustOptions

    def inspect(self, batch):
        keep = torch.ones_like(batch.present)
        keep[:, self.options.party] = False
        return Verdict(keep=keep)

    def guard(self, batch, top):
        return self.inspect(batch)


class Doubler(Defense):
    def inspect(self, batch):
        self.saw = batch.present
        return Verdict(keep=torch.ones_like(batch.present), blocks=2 * batch.blocks)


class Oracle(Defense):
    def guard(self, batch, top):
        assert batch.labels is None
        logits = torch.tensor([[0.0, 9.0]]).expand(len(batch), 2)
        return Verdict(keep=batch.present, logits=logits, statuses=["corroborated"] * len(batch))


class Diarist(Defense):
    calls: ClassVar[list[str]] = []

    def inspect(self, batch):
        self.calls.append("inspect")
        return super().inspect(batch)

    def settle(self):
        self.calls.append("settle")

    def state(self):
        self.calls.append("state")
        return {}


def chain_of(*defenses):
    setup = Setup(("a", "b", "c"), ("x", "y"), 2, "concat", 10, 2, 0, torch.device("cpu"))
    return Chain(
        [PluginConfig(name=f"{__name__}:{name}", **options) for name, options in defenses], setup
    )


TOP = TopModel(ModelConfig(embedding=2), 3, 2, 0, seed=0)
PRESENT = torch.tensor([[True, True, True], [True, True, False]])
BATCH = Batch(torch.ones(2, 3, 2), PRESENT, torch.empty(2, 0), labels=torch.tensor([0, 1]))


def test_a_link_sees_what_the_last_one_left_and_cannot_bring_a_block_back():
    chain = chain_of(("Distrust", {"party": 0}), ("Doubler", {}))
    seen = chain.inspect(BATCH)
    kept = [[False, True, True], [False, True, False]]
    assert chain.defenses[1].saw.tolist() == seen.batch.present.tolist() == kept
    assert (seen.batch.blocks == 2).all()
    assert [mask.sum() for mask in seen.rejected.values()] == [2, 0]


def test_absence_makes_a_prediction_partial_whatever_a_link_says():
    answers = chain_of(("Oracle", {})).answer(BATCH, TOP)
    assert answers.statuses == ["corroborated", "partial"]
    assert answers.concerned.tolist() == [[False, False, False], [False, False, True]]
    assert (answers.probabilities[:, 1] > 0.999).all()


def test_a_rejected_block_is_suspect_and_overrules_an_earlier_answer():
    answers = chain_of(("Oracle", {}), ("Distrust", {"party": 2})).answer(BATCH, TOP)
    assert answers.statuses == ["suspect", "partial"]
    without = replace(BATCH, present=PRESENT[[1, 1]])
    expected = TOP(without.blocks, without.present, without.own).softmax(1)
    torch.testing.assert_close(answers.probabilities[0], expected[0])
    assert answers.probabilities[1, 1] > 0.999


def test_a_class_that_is_no_defense_is_refused():
    with pytest.raises(InputError, match="is no defense"):
        chain_of(("DistrustOptions", {}))


def test_a_rejected_party_gets_no_gradient_and_is_audited(tmp_path):
    job = write_lender(tmp_path, defenses=[{"name": f"{__name__}:Distrust", "party": 0}])
    result = securesplit.run(job, tmp_path / "run", in_process=True, quiet=True)
    bank = dict(FinishedParty.load(tmp_path / "run" / "parties" / "bank"))
    untrained = bottom_model(bank["weights"]["0.weight"].shape[1], [16], 8, bank["seed"])
    torch.testing.assert_close(bank["weights"], dict(untrained.state_dict()))
    assert result["detection"]["dropped"] == result["detection"]["honest_dropped"] == 0.5
    (groups,) = audit_events(tmp_path / "run", "step")[0]["rejected"].values()
    assert [(group["parties"], len(group["rows"])) for group in groups] == [(["bank"], 32)]
    rows = read_csv(tmp_path / "run" / "predictions.csv")
    assert {(row["status"], row["parties"]) for row in rows} == {("suspect", "bank")}


def test_a_step_is_settled_once_the_next_is_asked_for_or_before_it_is_saved(tmp_path, monkeypatch):
    calls = Diarist.calls
    monkeypatch.setattr(Hook, "observe", lambda *_: calls.append("gradient"))
    train, recovery = {"epochs": 1, "batch_size": 150}, {"checkpoint_steps": 2}
    job = write_lender(tmp_path, defenses=[f"{__name__}:Diarist"], train=train, recovery=recovery)
    securesplit.run(
        job, tmp_path / "run", overrides={"matching": "plain"}, in_process=True, quiet=True
    )
    assert " ".join(calls).startswith(
        "state inspect gradient gradient settle inspect settle state gradient gradient "
        "inspect settle gradient gradient"
    )
    assert [entry["step"] for entry in audit_events(tmp_path / "run", "step")] == [0, 1, 2]


def test_an_entry_point_keeps_a_name_that_was_built_in_later(tmp_path, monkeypatch):
    (info := tmp_path / "theirs-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: theirs\nVersion: 1\n")
    plain = "securesplit.defenses:Defense"
    (info / "entry_points.txt").write_text(f"[securesplit.defenses]\ndp={plain}\nquorum={plain}\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert [DEFENSES.find(name).__name__ for name in ("dp", "quorum")] == ["Defense", "Quorum"]
