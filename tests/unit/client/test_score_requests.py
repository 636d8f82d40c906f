"""Whatever either side of a score model sends is untrusted."""

import numpy as np
import pytest
import torch
from support.scoring import write_applicants

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.loader import load_job
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import ProtocolError
from securesplit.proto import messages as m
from securesplit.server.parties.admission import AdmissionQueue, welcome_to
from securesplit.server.parties.link import MemoryLink
from securesplit.server.parties.pool import PartyPool
from securesplit.server.parties.reasons import fetch_columns
from securesplit.server.serving.explanations import reasons
from securesplit.server.stopping import StopRequest

LABELS = (np.arange(20, dtype="f4") % 2)[:, None]


@pytest.fixture
def welcome(tmp_path):
    job = load_job(write_applicants(tmp_path, 30), {"model.embedding": 1})
    return welcome_to(job, "0" * 16, serving=False)


def test_a_client_from_before_score_models_is_told_to_upgrade(welcome):
    assert (
        "scores. Upgrade the client"
        in AdmissionQueue(welcome, ("bank",)).refusal(m.Hello("bank", "train")).reason
    )


@pytest.mark.parametrize(
    "requests",
    [
        [m.Fit(LABELS[1:], 2, 0)],
        [m.Fit(LABELS + 0.5, 2, 0)],
        [m.Fit(LABELS * np.nan, 0, 0)],
        [m.Fit(LABELS, 2, 0.5)],
        [m.Fit(LABELS, 2, np.nan)],
        [m.Fit(LABELS, 10**9, 0)],
        [m.Embed(1, np.arange(3))],
        [m.KeepBest()],
        [m.Fit(LABELS, 2, 0), m.Embed(1, np.arange(3)), m.Explain(1)],
    ],
)
def test_a_party_refuses_bad_targets_and_names_no_column_unless_allowed(
    welcome, requests, tmp_path
):
    settings = PartySettings(
        "bank",
        PartyConfig(path=tmp_path / "bank.csv", id="id", reasons=False),
        tmp_path,
        consent=Consent(True),
    )
    party = VerticalParty(settings, Hook())
    assert "reasons" not in party.hello().supports
    for message in (welcome, m.Roster(np.arange(20)), *requests[:-1]):
        party.handle(message)
    with pytest.raises(ProtocolError):
        party.handle(requests[-1])


@pytest.mark.parametrize(
    ("codes", "name"), [([[1, 0]], "a; b c" + "x" * 94), ([[2, 0]], ""), ([[1, 0], [1, 0]], "")]
)
def test_a_partys_names_stay_short_text_and_bad_codes_are_a_fault(codes, name):
    faults, reply = [], m.Reasons(np.array(codes), ("a; b\nc" + "x" * 500,))
    pool = PartyPool(("p",), 1, 1, lambda party, _: faults.append(party), StopRequest())
    pool.add(MemoryLink(m.Hello("p", "serve", supports=("reasons",)), lambda _: reply))
    assert fetch_columns(pool, torch.ones(1, 1, dtype=torch.bool)).ravel().tolist() == [name, ""]
    assert faults == ["p"] * (not name)


def test_no_sides_column_can_pass_for_two_reasons():
    names = np.array([["x (+); bank: debt"], ["a;b"]])
    found = reasons([2, -1], 1, ["telco", "labels"], names)
    assert found == ("telco: x (+), bank: debt (+)", "labels: a,b (-)")
