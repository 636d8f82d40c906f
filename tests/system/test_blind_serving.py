"""Blind serving. TLS is off, so the capture is what the partner itself gets to see."""

import asyncio
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from support import background, free_address, read_csv, wait_until, write_csv
from support.scoring import files_of, train, write_applicants
from support.wiretap import dictionary_search, wiretap

import securesplit
from securesplit import rollout
from securesplit.client.consent import CapReached
from securesplit.client.vertical.model import FinishedParty
from securesplit.core import limits
from securesplit.core.config.loader import load_job
from securesplit.core.crypto.matching import Query
from securesplit.core.errors import ProtocolError
from securesplit.core.files import read_json
from securesplit.core.reloading import ReloadRequest
from securesplit.lab.local.predict import _serving_party
from securesplit.proto import codec
from securesplit.proto import messages as m
from securesplit.server.parties import id_index
from securesplit.server.parties.link import MemoryLink
from securesplit.server.serving.front import Front
from securesplit.server.serving.models import ServedModels

IDS = [f"c{number:05}" for number in range(200)]
PARTIES = ("bank", "telco")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With three classes, so that a record holds several scores. Only the bank names columns,
    and the telco's scores carry the noise of a cap."""
    labels = {"path": "labels.csv", "id": "id", "column": "grade", "features": ["age"]}
    serving = {"blind": True, "monitor": False}
    job = write_applicants(
        tmp_path_factory.mktemp("blind"), len(IDS), labels=labels, serving=serving
    )
    telco = {"parties.telco.reasons": False, "parties.telco.max_exposure": 0.3}
    train(job, run := job.with_name("run"), telco)
    assert FinishedParty.load(run / "parties" / "telco").measures.score_kept < 1
    return job, run, {row.id: row for row in securesplit.predict(run, files_of(job))}


def greeted(trained, name, welcome):
    party = _serving_party(trained[1], name, trained[0].with_name(f"{name}.csv"), name == "bank")
    hello = party.hello()
    party.handle(welcome)
    return party, hello


def models_of(trained, **settings):
    return ServedModels(load_job(trained[0], settings), trained[1], "test", ReloadRequest())


def answers(trained, calls, change=lambda reply: reply, **settings):
    """The rows of calls that are made at once, and the bank's link, whose replies are changed."""

    async def go():
        models, links = models_of(trained, **settings), {}
        for name in PARTIES:
            party, hello = greeted(trained, name, models.live.welcome)
            changed = change if name == "bank" else lambda reply: reply
            links[name] = MemoryLink(hello, lambda one, p=party, c=changed: c(p.handle(one)))
            await models.live.engine.partners[name].admit(links[name])
        front = Front(models)
        replies = await asyncio.gather(*(front.predict(ids, {}) for ids in calls))
        return [row for reply in replies for row in reply.rows], links["bank"]

    return asyncio.run(go())


def test_merged_and_bulk_calls_get_the_ordinary_answers(trained, monkeypatch):
    calls = [[id_] for id_ in IDS[:20]] + [[IDS[3], "nobody", IDS[3]], IDS[:100], IDS[100:]]
    ordinary, _ = answers(trained, calls, **{"serving.blind": False})
    replies = []
    # So that the records come in two pieces.
    monkeypatch.setattr(limits, "IDS_A_MESSAGE", 128)
    monkeypatch.setattr(id_index, "_PIECE", 128)
    blind, _ = answers(trained, calls, lambda reply: replies.append(reply) or reply)
    assert blind == ordinary and {type(reply) for reply in replies} == {m.Records, m.Matched}
    assert len(replies) < 10
    reasons = "; ".join(reason for row in blind for reason in row.reasons)
    assert "bank: debt" in reasons and "telco: " not in reasons


def test_a_changed_record_is_refused_and_the_partner_is_not_told(trained, caplog):
    def spoil(reply):
        if isinstance(reply, m.Records):
            reply.records[7, -20] ^= 1
        return reply

    rows, link = answers(trained, [IDS], spoil)
    (spoilt,) = [row for row in rows if row.status == "partial"]
    assert "bank" in spoilt.parties and not spoilt.contributions.get("bank")
    assert not link.closed
    assert "Refused a record of bank" in caplog.text and spoilt.id not in caplog.text


def test_a_partner_counts_blind_queries_and_opens_no_record_in_any_other_way(trained):
    blind = models_of(trained).live.welcome
    party, _ = greeted(trained, "bank", blind)
    party.settings.consent.max_queries, query = 3, Query(IDS[:2])
    keyed = party.handle(m.Match(query.points)).points
    with pytest.raises(CapReached, match="--max-queries"):
        party.handle(m.Match(query.points))
    for request in (m.Embed(1, np.uint32([0])), m.ListIds(0), m.ListRecords(1)):
        with pytest.raises(ProtocolError):
            party.handle(request)
    party.hello()
    party.handle(replace(blind, requires=("scores",)))
    assert not np.array_equal(party.handle(m.Match(query.points)).points, keyed)


def test_it_is_refused_for_a_network_and_to_an_older_client(trained):
    with pytest.raises(securesplit.InputError, match=r"serving\.blind is for score models"):
        load_job(trained[0], {"model.kind": "network"})
    older = m.Hello("bank", "serve", supports=("scores",))
    assert "blind. Upgrade the client" in models_of(trained).live.refusal(older).reason


def test_two_replicas_and_a_shadow_serve_through_a_refresh_and_show_the_partner_no_id(
    trained, without_torch, tmp_path
):
    job, run, due = trained
    shutil.copytree(run, live := tmp_path / "live")
    train(job, shadow := tmp_path / "shadow")
    rollout.add(live, shadow)
    for name in PARTIES:
        rollout.add(live / "parties" / name, shadow / "parties" / name)
        shutil.copy(job.with_name(f"{name}.csv"), tmp_path)
    first, second = free_address(), free_address()
    with wiretap(first) as (tap, captured), background(tmp_path) as start:
        flags = ["--serve", "--insecure", "--out"]
        servers = [start("server", job, *flags, live, "--listen", one) for one in (first, second)]
        bank, _ = (
            start(
                *("client", *flags, live / "parties" / name, "--name", name, *more),
                *("--data", tmp_path / f"{name}.csv", "--server", f"{dialled},{second}"),
                env=without_torch if name == "telco" else None,
            )
            for name, dialled, more in (("bank", tap, ["--reasons"]), ("telco", first, []))
        )
        for server in servers:
            server.wait_for("is serving", 4)
        with securesplit.Client(second, insecure=True) as caller:
            assert caller.predict(IDS[:3]) == [due[id_] for id_ in IDS[:3]]
        with securesplit.Client(first, insecure=True) as caller:
            for _ in range(2):
                assert caller.predict(IDS[:1]) == [due[IDS[0]]]

            def compared():
                replicas = map(read_json, live.glob("replicas/*.json"))
                return sum((one["comparison"] or {}).get("rows", 0) for one in replicas)

            wait_until(lambda: compared() == 5)
            # Two calls, each to the live model and to the shadow.
            opening = next(codec.encode(m.Match(np.zeros((1, 32), np.uint8))))[:-32]
            points = re.findall(re.escape(opening) + b"(?s:(.{32}))", b"".join(captured))
            assert len(points) == len(set(points)) == 4

            rows = read_csv(tmp_path / "bank.csv")
            next(row for row in rows if row["id"] == IDS[1])["debt"] = "3"
            write_csv(tmp_path / "new.csv", list(rows[0]), [row.values() for row in rows])
            (tmp_path / "new.csv").replace(tmp_path / "bank.csv")
            bank.send_signal(signal.SIGUSR1)

            def refreshed():
                same, changed = caller.predict(IDS[:2])
                assert same == due[IDS[0]] and changed.status != "partial"
                return changed != due[IDS[1]]

            with ThreadPoolExecutor(2) as pool:
                list(pool.map(wait_until, [refreshed] * 2))
    assert not dictionary_search(b"".join(captured), IDS)
    sent = (live / "parties/bank/sent.jsonl").read_bytes()
    assert b"blind queries" in sent and not dictionary_search(sent, IDS)
