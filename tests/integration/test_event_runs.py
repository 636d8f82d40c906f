"""Whole runs on events, and what each end lets the other do with the cut-offs."""

import datetime
import sqlite3
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
from support import read_csv, write_csv
from support.matching import positions_of

import securesplit
from securesplit.client.consent import Consent, ConsentError, describe
from securesplit.client.hook import Hook
from securesplit.client.privacy.cap import cap_of
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.live import LiveParty
from securesplit.client.vertical.model import PartyDesign
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.loader import load_job
from securesplit.core.config.sides import PartyConfig
from securesplit.core.crypto.matching import Catalog, Query, proofs
from securesplit.core.errors import InputError, ProtocolError
from securesplit.lab.local.in_process import train_in_process
from securesplit.proto import messages as m
from securesplit.server.model import ServerModel
from securesplit.server.parties.admission import welcome_to
from securesplit.server.parties.link import MemoryLink
from securesplit.server.parties.pool import PartyPool
from securesplit.server.stopping import Paused, StopRequest
from securesplit.server.training.result import read_result
from securesplit.server.vertical.cutoffs import send_cutoffs
from securesplit.server.vertical.earlier import EarlierRun

ROWS = 300
IDS = [f"c{number:03}" for number in range(ROWS)]
DAYS = np.datetime64("2024-01-01") + np.random.default_rng(0).integers(300, size=ROWS)
# The first 20 people have no earlier order, and the next 20 no earlier call.
WITHOUT = {"shop": range(20), "telco": range(20, 40)}
NETWORK = {"model": {"kind": "network", "embedding": 2, "bottom": [8]}, "train": {"epochs": 2}}


def write_job(folder, later=None, parties=("shop", "telco"), **keys):
    """`later` seeds the events at or after each person's noon, which give the label away."""
    folder.mkdir(exist_ok=True)
    random = np.random.default_rng(1)
    risk = random.normal(size=ROWS)
    labels = zip(IDS, (f"{day} 12:00" for day in DAYS), (risk > 0).astype(int), strict=True)
    write_csv(folder / "labels.csv", ["id", "decided", "default"], labels)
    write_csv(folder / "bank.csv", ["id", "age"], zip(IDS, random.normal(size=ROWS), strict=True))
    for name, without in WITHOUT.items():
        rows = [
            (IDS[row], DAYS[row] - random.integers(1, 60), round(risk[row] + random.normal(), 3))
            for row in [*range(ROWS)] * 3
            if row not in without
        ]
        if later:
            other = np.random.default_rng([later, len(name)])
            forms = ("{}", "{} 12:00", "{}T07:00:00-05:00", "{} 23:59:59", "2025-06-01")
            rows += [
                (IDS[row], other.choice(forms).format(DAYS[row]), f"late {risk[row] > 0}")
                for row in other.integers(ROWS, size=400)
            ]
            rows = [rows[n] for n in other.permutation(len(rows))] + [("new", "2025-01-01", 1)]
        write_csv(folder / f"{name}.csv", ["id", "when", "amount"], rows)
    events = {"events": {"time": "when", "windows": [30]}}
    job = {
        "format": 2,
        "labels": {"path": "labels.csv", "id": "id", "column": "default", "time": "decided"},
        "parties": {
            name: {"path": f"{name}.csv", "id": "id"} | (events if name in WITHOUT else {})
            for name in parties
        },
        "defenses": [],
        "device": "cpu",
    }
    return load_job(job | keys, folder=folder)


def predictions(job, run, **options):
    train_in_process(job, run, {}, **options)
    return read_csv(run / "predictions.csv")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("events")
    train_in_process(write_job(folder), folder / "run", {})
    return folder / "run"


def test_later_events_change_no_score_and_no_reason_in_training_or_in_predict(run, tmp_path):
    tested = read_csv(run / "predictions.csv")
    assert predictions(write_job(tmp_path, later=1), tmp_path / "run") == tested
    assert len(tested) == (ROWS - 40) // 5 and "amount, " in tested[0]["reasons"]
    files = {name: tmp_path / f"{name}.csv" for name in ("labels", *WITHOUT)}
    again = {row.id: row for row in securesplit.predict(run, files)}
    for row in tested:
        assert again[row["id"]].probabilities["1"] == pytest.approx(float(row["p_1"]), abs=1e-5)
    assert {again[id_].status for id_ in IDS[:40]} == {"partial"} and "new" not in again


@pytest.mark.parametrize("times", [True, False])
def test_predict_spells_normalised_ids_as_the_first_table_does(tmp_path, times):
    keys = write_job(tmp_path, parties=("shop",)).model_dump(mode="json", exclude_defaults=True)
    train_in_process(load_job(keys, {"labels.normalize": ["zeros"]}), tmp_path / "run", {})
    shop, labels = tmp_path / "shop.csv", tmp_path / "labels.csv"
    shop.write_text(shop.read_text().replace("\nc0", "\nc000"))
    files = {"shop": shop} | ({"labels": labels} if times else {})
    ids = {row.id for row in securesplit.predict(tmp_path / "run", files)}
    assert ids == {row["id"] for row in read_csv(labels if times else shop)}


def test_a_live_look_up_counts_events_that_were_added_a_moment_before(run, tmp_path):
    database = sqlite3.connect(tmp_path / "shop.db", isolation_level=None)
    database.execute("CREATE TABLE orders AS SELECT 'old' AS id, '2024-01-01' AS 'when', 1 amount")
    keys = {"database": f"sqlite:///{tmp_path}/shop.db", "query": "SELECT * FROM orders"}
    own = PartyConfig(id="id", events={"time": "when"}, **keys)
    party = LiveParty(PartySettings("shop", own, run / "parties/shop", serving=True), Hook())
    model = ServerModel.load(run)
    party.hello()
    party.handle(welcome_to(model.job, model.run_id, serving=True))
    for id_, amount in (("low", -2), ("high", 2)) * 2:
        database.execute("INSERT INTO orders VALUES (?, datetime('now'), ?)", (id_, amount))
    database.close()
    found = party.handle(m.Lookup(1, ("low", "nobody", "high")))
    scores = dict(zip(found.held, found.block[:, 0], strict=True))
    assert scores.keys() == {0, 2} and scores[0] < scores[2]


def test_later_events_change_no_network_with_presence_masks_even_if_they_come_mid_run(tmp_path):
    keys = NETWORK | {"join": "any", "parties": ("shop", "bank"), "matching": "plain"}
    expected = predictions(write_job(tmp_path / "plain", **keys), tmp_path / "first")
    assert {row["parties"] for row in expected} == {"", "shop"}
    with pytest.raises(Paused):
        predictions(job := write_job(tmp_path, later=2, **keys), tmp_path / "run", pause_epoch=1)
    with (tmp_path / "shop.csv").open("a") as file:
        file.write(f"{IDS[50]},2025-07-01,7\n")
    assert predictions(job, tmp_path / "run") == expected


def test_a_refit_adds_times_and_a_partner_to_a_model_that_is_warned_of_having_none(tmp_path):
    job = write_job(tmp_path, matching="plain", join="any")
    first = job.model_copy(update={"parties": {"telco": job.parties["telco"]}})
    train_in_process(first.updated("labels", time=None), tmp_path / "first", {})
    rows = predictions(job, tmp_path / "second", earlier=EarlierRun(tmp_path / "first"))
    partial = [row["id"] for row in rows if row["parties"]]
    assert partial and partial == [row["id"] for row in rows if row["id"] in IDS[:20]]
    warned = [one for one in read_result(tmp_path / "second")["warnings"] if "labels.time" in one]
    assert len(warned) == 1 and warned[0].startswith("telco holds events")
    coarser, second = job.updated("labels", time_unit="month"), EarlierRun(tmp_path / "second")
    with pytest.raises(InputError, match=r"the times in labels\.time changed"):
        train_in_process(coarser, tmp_path / "third", {}, earlier=second)


def greeted(folder, cap=None, **changes):
    job = write_job(folder.parent)
    own = job.parties["shop"].model_copy(update={"max_exposure": cap or {}})
    party = VerticalParty(PartySettings("shop", own, folder, seed=1, consent=Consent(True)), Hook())
    welcome = replace(welcome_to(job, "0" * 16, serving=False), **changes)
    party.hello()
    party.handle(welcome)
    return party, describe(welcome, events=True)


def cutoffs(positions, day):
    seconds = datetime.datetime.fromisoformat(f"{day}T00:00Z").timestamp()
    return m.Cutoffs(np.column_stack([positions, np.full(len(positions), seconds)]).astype("u4"))


def test_a_server_gets_one_cut_off_for_each_row_that_it_has_matched(tmp_path):
    party, preview = greeted(tmp_path / "shop")
    assert "one time for each matched row, to the second" in preview
    (catalog := Catalog()).extend(party.handle(m.ListIds(0)).tags)
    answer = party.handle(m.Match((query := Query(IDS[100:])).points)).points
    matched = positions_of(query, answer, catalog)
    party.handle(m.Prove(proofs(query.outputs(answer))))
    with pytest.raises(ProtocolError, match="before any cut-offs"):
        party.handle(m.Roster(matched))
    with pytest.raises(ConsentError, match="not matched"):
        party.handle(cutoffs(np.arange(ROWS - 20), "2024-06-01"))
    for wrong in (cutoffs(matched[[0, 0]], "2024-06-01"), m.Cutoffs(np.ones((1, 3), "u4"))):
        with pytest.raises(ProtocolError, match="not one for each row"):
            party.handle(wrong)
    lacking = party.handle(cutoffs(matched, "2024-06-01")).rows
    assert 0 < len(lacking) < len(matched)
    with pytest.raises(ProtocolError, match="no event before"):
        party.handle(m.Roster(matched))
    # Nor after a restart, nor by first saying that it has no times.
    party, preview = greeted(tmp_path / "shop", plain_ids=True, time_unit="")
    assert "every event up to the table's end counts" in preview
    with pytest.raises(ProtocolError, match="no event before"):
        party.handle(m.Roster(lacking))
    party, _ = greeted(tmp_path / "shop", plain_ids=True)
    assert np.array_equal(party.handle(cutoffs(matched, "2024-06-01")).rows, lacking)
    with pytest.raises(ConsentError, match="another time for a row"):
        party.handle(cutoffs(matched[:1], "2024-05-31"))


def test_under_a_cap_the_server_cannot_start_again_with_other_people(tmp_path, caplog):
    party, _ = greeted(tmp_path / "shop", {"Amount": 0.3}, plain_ids=True)
    ids = party.handle(m.ListIds(0)).ids
    first, second = np.argsort(ids)[:100].reshape(2, 50)
    for people, outcome in ((first, nullcontext()), (second, pytest.raises(ConsentError))):
        party.handle(cutoffs(people, "2025-01-01"))
        with outcome:
            party.handle(m.Roster(people))
    assert "well before the times of 50 rows" in caplog.text
    caps = PartyDesign.load(tmp_path / "shop").caps
    assert cap_of(caps, "amount, last") == 0.3 and cap_of(caps, "when, days since the last") == 1


def exchange(answer):
    """Of five rows, `bank` lacks the first and `shop` the last."""
    heard, faults = {"bank": [], "shop": []}, []
    pool = PartyPool(
        tuple(heard),
        1,
        5,
        lambda _, what: faults.append(what) or m.Goodbye("failed"),
        StopRequest(),
    )
    for name, supports in (("bank", ()), ("shop", ("events",))):

        def handle(message, name=name):
            heard[name].append(message.times.tolist())
            return m.Eventless(np.array(answer[len(heard[name]) - 1], "u4"))

        pool.add(MemoryLink(m.Hello(name, "train", supports=supports), handle))
    found = {"bank": np.array([-1, 0, 1, 2, 3]), "shop": np.array([9, 8, 7, 6, -1])}

    def usable(found):
        return np.flatnonzero(np.all([one >= 0 for one in found.values()], 0))

    found = send_cutoffs(pool, np.arange(5) * 10.0, found, usable, lambda *_: None)
    return found["shop"].tolist(), heard, faults


def test_times_go_only_to_who_asks_and_only_for_rows_that_the_run_can_use():
    heard = {"bank": [], "shop": [[[6, 30], [7, 20], [8, 10]], [[6, 30], [8, 10]]]}
    assert exchange([[7], []]) == ([9, 8, -1, 6, -1], heard, [])
    for answer in ([[9]], [[7, 7]], [[7], [6]]):
        assert "rows that it may not name" in exchange(answer)[2][0]
    with pytest.raises(InputError, match="no event before the time of any row"):
        exchange([[6, 7, 8]])
