"""A partner's client does only what it was started for."""

from dataclasses import replace

import numpy as np
import pytest
from support import write_lender
from support.matching import positions_of

import securesplit
from securesplit.client.consent import Consent, ConsentError
from securesplit.client.counts import Counts
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.sides import PartyConfig
from securesplit.core.crypto.matching import Catalog, Query, proofs
from securesplit.core.errors import ProtocolError
from securesplit.proto import messages as m
from securesplit.server.model import ServerModel
from securesplit.server.parties.admission import welcome_to


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("consent")
    job = write_lender(folder, rows=100, defenses=[])
    securesplit.run(job, folder / "run", in_process=True, quiet=True)
    return folder / "run"


def greeted(run, consent, serving=True, **changes):
    model = ServerModel.load(run)
    data, folder = run.parent / "bank.csv", run / "parties" / "bank"
    settings = PartySettings(
        "bank",
        PartyConfig(path=data, id="customer", reasons=False),
        folder,
        serving=serving,
        consent=consent,
    )
    party = VerticalParty(settings, Hook())
    party.hello()
    party.handle(replace(welcome_to(model.job, model.run_id, serving=True), **changes))
    return party


def test_plain_ids_need_a_flag(run):
    with pytest.raises(ConsentError, match="--allow-plain-ids"):
        greeted(run, Consent(), plain_ids=True)
    assert greeted(run, Consent(allow_plain_ids=True)).handle(m.ListIds(0)).ids == ()
    listed = greeted(run, Consent(allow_plain_ids=True), plain_ids=True).handle(m.ListIds(0)).ids
    assert list(listed) != sorted(listed) == [f"c{number:04}" for number in range(100)]


def test_predictions_need_a_flag(run):
    with pytest.raises(ConsentError, match="--serve"):
        greeted(run, Consent(), serving=False)


def test_a_serving_model_cannot_be_trained(run):
    rows = np.uint32([1])
    for request in (m.Embed(1, rows, training=True), m.Roster(rows), m.Finish()):
        with pytest.raises(ProtocolError, match="out of turn"):
            greeted(run, Consent()).handle(request)


def test_a_model_is_not_served_under_another_runs_top(run):
    with pytest.raises(ConsentError, match="belongs to run"):
        greeted(run, Consent(), run_id="0" * 16)


def test_the_width_is_capped(run):
    greeted(run, Consent(max_width=8))
    with pytest.raises(ConsentError, match=r"width 8.*--max-width"):
        greeted(run, Consent(max_width=7))


@pytest.mark.parametrize(
    ("caps", "request_", "flag"),
    [
        ({"max_ids": 4}, lambda: m.Match(Query(["a", "b"]).points), "--max-ids"),
        ({"max_queries": 4}, lambda: m.Embed(1, np.uint32([1, 2])), "--max-queries"),
    ],
)
def test_clients_that_share_a_folder_share_their_caps(run, caps, request_, flag, tmp_path):
    first, second = (Consent(**caps, counts=Counts(tmp_path / "counts")) for _ in range(2))
    for consent in (first, second):
        assert greeted(run, consent).handle(request_())
    with pytest.raises(ConsentError, match=flag):
        greeted(run, first).handle(request_())


def test_what_a_cap_refuses_is_not_counted_and_a_damaged_count_is_no_new_allowance(tmp_path):
    counts = Counts(path := tmp_path / "counts")
    assert [counts.add_queries(count, 5) for count in (3, 3, 2, 1)] == [True, False, True, False]
    path.write_bytes(b"nonsense\n")
    with pytest.raises(securesplit.InputError, match="is damaged"):
        Counts(path).add_queries(1, 5)


def test_rows_that_were_never_matched_count_against_the_cap_on_ids(run):
    party = greeted(run, Consent(max_ids=2))
    for ticket in (1, 2):
        assert party.handle(m.Embed(ticket, np.uint32([1, 2, 2])))
    with pytest.raises(ConsentError, match="--max-ids"):
        party.handle(m.Embed(3, np.uint32([3])))


def training(run, folder, **changes):
    model = ServerModel.load(run)
    settings = PartySettings(
        "bank",
        PartyConfig(path=run.parent / "bank.csv", id="customer", reasons=False),
        folder,
        consent=Consent(True),
    )
    party = VerticalParty(settings, Hook())
    party.hello()
    party.handle(replace(welcome_to(model.job, model.run_id, serving=False), **changes))
    return party


def matched(party):
    """The positions of 40 ids and their proofs, and some other positions."""
    (catalog := Catalog()).extend(party.handle(m.ListIds(0)).tags)
    query = Query([f"c{number:04}" for number in range(40)])
    answer = party.handle(m.Match(query.points)).points
    positions = positions_of(query, answer, catalog)
    return positions, proofs(query.outputs(answer)), np.setdiff1d(np.arange(100), positions)


def test_a_training_server_gets_only_the_rows_that_it_proves_also_after_a_restart(run, tmp_path):
    positions, shown, others = matched(party := training(run, tmp_path))
    with pytest.raises(ConsentError, match="not matched"):
        party.handle(m.Roster(positions[:30]))
    party.handle(m.Prove(np.concatenate([shown, np.zeros_like(shown)])))
    with pytest.raises(ConsentError, match="not matched"):
        party.handle(m.Roster(np.append(positions[:30], others[0])))
    party.handle(m.Roster(positions[:30]))
    for one in (party, training(run, tmp_path)):
        assert len(one.handle(m.Embed(1, positions)).block) == 40
        with pytest.raises(ConsentError, match="not matched"):
            one.handle(m.Embed(2, others[:1]))


def test_a_server_of_the_first_release_gets_no_more_rows_than_it_tested_ids(run, tmp_path):
    positions, _, others = matched(party := training(run, tmp_path, job_format=0))
    party.handle(m.Roster(positions[:30]))
    assert party.handle(m.Embed(1, np.tile(positions, 2)))
    with pytest.raises(ConsentError, match="not matched"):
        party.handle(m.Embed(2, others[:1]))


def test_a_request_that_would_exhaust_memory_is_refused(run, tmp_path):
    party = training(run, tmp_path, hidden=(8192, 1) * 8, plain_ids=True)
    party.handle(m.Roster(np.arange(50, dtype=np.uint32)))
    with pytest.raises(ProtocolError, match="past the limit"):
        party.handle(m.Embed(1, np.zeros(5000, np.uint32), training=True))
