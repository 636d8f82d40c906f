"""What crosses the wire. TLS is off, so the capture is what each side itself gets to see."""

import hashlib
import signal
import struct

import numpy as np
import pytest
from support import background, free_address, read_csv, write_csv, write_lender
from support.wiretap import dictionary_search, wiretap

import securesplit
from securesplit.client.vertical.model import FinishedParty
from securesplit.core.config.sides import PartyConfig
from securesplit.core.inputs.features import read_features
from securesplit.server.records.rows import load_test_batch, read_rows

DICTIONARY = [f"c{number:04}" for number in range(600)]


@pytest.fixture(scope="module")
def tapped(tmp_path_factory):
    """A partner holding c0100 to c0599 trains and serves with a lender holding c0000 to c0499."""
    folder = tmp_path_factory.mktemp("privacy")
    job = write_lender(folder, parties={"telco": None}, train={"epochs": 2}, defenses=[])
    for name, kept in (("labels", DICTIONARY[:500]), ("telco", DICTIONARY[100:])):
        rows = [row for row in read_csv(folder / f"{name}.csv") if row["customer"] in kept]
        write_csv(folder / f"{name}.csv", list(rows[0]), [row.values() for row in rows])
    address = free_address()
    with wiretap(address) as (tap, captured), background(folder) as start:
        server = ["server", job, "--listen", address, "--out", folder / "run", "--insecure"]
        client = ["client", "--server", tap, "--name", "telco", "--data", folder / "telco.csv"]
        client += ["--id", "customer", "--out", folder / "telco", "--insecure"]
        logs = [process.finish() for process in [start(*server), start(*client)]]
        serving = [start(*server, "--serve"), start(*client, "--serve")]
        serving[0].wait_for("telco is serving")
        with securesplit.Client(address, insecure=True) as caller:
            answers = caller.predict(DICTIONARY[50:150])
        for process in serving:
            process.send_signal(signal.SIGTERM)
        logs += [process.finish() for process in serving]
    assert [row.status for row in answers] == ["error"] * 50 + ["unchecked"] * 50
    return folder, b"".join(captured), logs


def test_the_capture_holds_the_embeddings(tapped):
    folder, capture, _ = tapped
    blocks = load_test_batch(folder / "run").blocks.numpy()
    # A few straddle the header of an HTTP/2 frame.
    assert np.mean([block.tobytes() in capture for block in blocks]) > 0.9


def test_matching_gives_the_rows_of_a_plain_join(tapped):
    assert sorted(read_rows(tapped[0] / "run").ids) == DICTIONARY[100:500]


def test_a_dictionary_search_recovers_no_id_though_it_does_from_hashes(tapped):
    assert dictionary_search(tapped[1], DICTIONARY) == set()
    hashed = b"".join(hashlib.sha256(id_.encode()).digest() for id_ in DICTIONARY[500:])
    assert dictionary_search(hashed, DICTIONARY) == set(DICTIONARY[500:])
    assert dictionary_search(b"\x12\x05c0007\x12\x10ab3c02449e1f77d0", DICTIONARY) == {"c0007"}


def test_no_feature_value_or_column_name_crosses(tapped):
    folder, capture, _ = tapped
    words = ["customer", "calls", "basic", "outcome"]
    assert [word for word in words if word.encode() in capture] == []
    calls = [row["calls"] for row in read_csv(folder / "telco.csv")]
    assert not any(text.encode() in capture for text in calls if len(text) > 5)
    assert not any(struct.pack("<d", float(text)) in capture for text in calls)
    features = read_features(PartyConfig(path=folder / "telco.csv", id="customer"))
    inputs = features.encode(FinishedParty.load(folder / "telco").preprocessing)
    # Four bytes can agree by chance, but not for more than one row in a hundred.
    assert np.mean([struct.pack("<f", float(text)) in capture for text in calls]) < 0.01
    assert np.mean([row.tobytes() in capture for row in inputs]) < 0.01


def test_logs_warn_of_insecure_and_hold_no_ids(tapped):
    for log in tapped[2]:
        assert "Warning: Running with --insecure" in log
        assert not any(f" {id_}" in log or f"'{id_}'" in log for id_ in DICTIONARY)
