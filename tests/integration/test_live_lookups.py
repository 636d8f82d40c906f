"""Live look-ups with a network, on events whose id has two columns and is normalised."""

import contextlib
import sqlite3
import time
from dataclasses import replace

import numpy as np
import pytest
from support import write_csv

from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.checking import checked_party
from securesplit.core.config.loader import load_job
from securesplit.core.errors import InputError, ProtocolError
from securesplit.lab.local.in_process import train_in_process
from securesplit.proto import messages as m
from securesplit.server.parties.admission import welcome_to
from securesplit.server.parties.lookups import found_blocks, lookup_for

QUERY = "select lower(branch) as branch, account, at, amount from orders"


def test_events_are_looked_up_by_a_normalised_id_of_two_columns(tmp_path):
    people = [(branch, account) for branch in ("A", "B") for account in range(30)]
    labels = [(*one, n % 2) for n, one in enumerate(people)]
    write_csv(tmp_path / "labels.csv", ["branch", "account", "y"], labels)

    def add(orders):
        with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as shop, shop:
            shop.execute("CREATE TABLE IF NOT EXISTS orders (branch, account, at, amount)")
            shop.executemany("INSERT INTO orders VALUES (?, ?, ?, ?)", orders)

    add((*one, f"2024-0{1 + k}-11", n % 7 + k) for n, one in enumerate(people) for k in range(3))
    key = {"id": ["branch", "account"], "normalize": ["case"]}
    settings = {
        "labels": {"path": "labels.csv", "column": "y", **key},
        "parties": {
            "shop": {"database": "shop.db", "query": QUERY, "events": {"time": "at"}, **key}
        },
        "model": {"embedding": 4, "bottom": [8]},
        "train": {"epochs": 1},
        "defenses": [],
        "matching": "plain",
    }
    train_in_process(job := load_job(settings, folder=tmp_path), tmp_path / "run", {})
    own = job.parties["shop"].model_copy(update={"live": True})
    given = PartySettings("shop", own, tmp_path / "run/parties/shop", serving=True)
    party = checked_party(given, Hook()).party
    party.handle(replace(welcome_to(job, party.hello().run_id, True), plain_ids=False))

    add([("C", 1, "2024-02-02", 5), ("A", 2, "2024-02-03", "spoilt")])
    calls = [["a|1", "b|2", "a|2", "a|1"], ["c|1", "c|2", "a", "a|1|1"]]
    reply = party.handle(request := lookup_for(1, calls))
    first, second = found_blocks(request, calls, 4, [reply])
    assert [*first.held, *second.held] == [True, True, False, True, True, False, False, False]
    held = ["a|1", "b|2", "c|1"]
    whole = replace(given, own=job.parties["shop"])
    model = checked_party(whole, Hook(), False, dict.fromkeys(held, time.time())).party._model
    assert np.allclose([*first.values, *second.values], model.sender.serve(np.array([0, 1, 0, 2])))

    as_written = own.model_copy(update={"query": "select * from orders"})
    with pytest.raises(InputError, match="not in their normal form"):
        checked_party(replace(given, own=as_written), Hook())


@pytest.mark.parametrize(
    ("ticket", "rows", "held"), [(1, 1, (2,)), (1, 2, (0, 0)), (1, 2, (0,)), (2, 1, (0,))]
)
def test_a_reply_that_does_not_fit_the_ids_is_a_fault(ticket, rows, held):
    reply = m.Found(ticket, np.zeros((rows, 1), np.float32), held)
    with pytest.raises(ProtocolError):
        found_blocks(lookup_for(1, calls := [["a", "b"]]), calls, 1, [reply])
