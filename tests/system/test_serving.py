"""A finished run, served by real processes under mutual TLS."""

import json
import shutil
import signal
import urllib.request
from types import SimpleNamespace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from support import background, command, free_address, read_csv, write_csv, write_lender

import securesplit
from securesplit import InputError
from securesplit.core.config.sides import LabelsConfig
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.tables.table import read_table
from securesplit.core.tls.authority import issue_trial
from securesplit.core.tls.identity import Identity
from securesplit.proto.dialing import Endpoint
from securesplit.proto.wire_pb2 import PredictRequest
from securesplit.proto.wire_pb2_grpc import CoordinatorStub
from securesplit.server.serving.own_columns import OwnColumns


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    folder = tmp_path_factory.mktemp("serving")
    job, run, certs = write_lender(folder, rows=1500), folder / "run", folder / "certs"
    securesplit.run(job, run, in_process=True, quiet=True)
    issue_trial(certs, ["bank", "telco"], ["127.0.0.1"])
    address, metrics = free_address(), free_address()
    with background(folder) as start:

        def client(name, out):
            return start(
                "client",
                *("--serve", "--server", address, "--name", name, "--id", "customer"),
                *("--data", folder / f"{name}.csv", "--out", out),
                *("--identity", certs / "parties" / name),
            )

        server = start(
            *("server", job, "--serve", "--listen", address, "--out", run, "--metrics", metrics),
            *("--identity", certs / "server", "--log-format", "json"),
        )
        parties = {name: client(name, run / "parties" / name) for name in ("bank", "telco")}
        server.wait_for("is serving", 2)
        with securesplit.Client(address, identity=certs / "caller") as caller:
            yield SimpleNamespace(
                folder=folder,
                address=address,
                metrics=metrics,
                server=server,
                parties=parties,
                start_client=client,
                caller=caller,
                identity=Identity.load(certs / "caller", "caller"),
            )
        server.send_signal(signal.SIGTERM)
        server.finish()


def same_answers(ours, theirs):
    assert [row["id"] for row in ours] == [row["id"] for row in theirs]
    for one, other in zip(ours, theirs, strict=True):
        assert float(one["p_late"]) == pytest.approx(float(other["p_late"]), abs=1e-5)
        assert all(one[key] == other[key] for key in ("prediction", "status", "parties"))


def test_the_command_gives_the_answers_of_the_run_itself(served, tmp_path):
    stored = served.folder / "run" / "predictions.csv"
    done = command(
        *("predict", "--server", served.address, "--ids", stored, "--out", tmp_path / "out.csv"),
        *("--identity", served.identity.folder),
    )
    assert done.returncode == 0, done.stderr
    same_answers(read_csv(tmp_path / "out.csv"), read_csv(stored))


def test_an_unknown_id_fails_its_row_alone_and_an_id_may_repeat(served):
    first, unknown, again = served.caller.predict(["c0007", "nobody", "c0007"])
    assert first == again
    assert first.prediction in ("late", "paid")
    assert first.probability == max(first.probabilities.values())
    assert (unknown.id, unknown.status, unknown.probability) == ("nobody", "error", None)


def test_the_caller_can_pass_the_label_holders_columns(served, tmp_path):
    ages = {row["customer"]: row["age"] for row in read_csv(served.folder / "labels.csv")}
    ids = sorted(ages)[:50]

    def risk(**columns):
        return [row.probabilities["late"] for row in served.caller.predict(ids, columns=columns)]

    assert risk(age=[ages[id_] for id_ in ids]) == pytest.approx(risk())
    assert sum(risk(age=[65] * 50)) > sum(risk(age=[25] * 50)) + 5
    assert risk(age=[40.5, None] * 25) == pytest.approx(risk(age=["40.5", ""] * 25))
    with pytest.raises(InputError, match="no column 'age'"):
        risk(height=[1] * 50)
    with pytest.raises(InputError, match="old"):
        risk(age=["old"] * 50)
    file = write_csv(tmp_path / "ids.csv", ["id", "age"], [[id_, 65] for id_ in ids])
    done = command(
        *("predict", "--server", served.address, "--ids", file, "--columns"),
        *("--out", tmp_path / "out.csv", "--identity", served.identity.folder),
    )
    assert done.returncode == 0, done.stderr
    from_file = [float(row["p_late"]) for row in read_csv(tmp_path / "out.csv")]
    assert from_file == pytest.approx(risk(age=[65] * 50), abs=1e-5)


def test_a_partner_reloads_a_newer_file_and_survives_a_broken_one(served):
    path, bank = served.folder / "bank.csv", served.parties["bank"]
    (before,) = served.caller.predict(["new"], columns={"age": [40]})
    assert before.status == "error"
    path.write_text(path.read_text() + "new,1200\n")
    bank.send_signal(signal.SIGHUP)
    served.server.wait_for("bank is serving, with 1,501 ids")
    (after,) = served.caller.predict(["new"], columns={"age": [40]})
    assert (after.status, after.parties) == ("partial", ("telco",))

    good = path.read_text()
    path.write_text(good + "new,1300\n")
    bank.send_signal(signal.SIGHUP)
    bank.wait_for("Still serving")
    path.write_text(good)
    assert served.caller.predict(["new"], columns={"age": [40]}) == [after]
    sent = (served.folder / "run/parties/bank/sent.jsonl").read_text().splitlines()
    assert json.loads(sent[-1])["ids"] == ["new"]


def test_a_part_of_another_run_is_refused(served, tmp_path):
    job = shutil.copytree(served.folder, tmp_path / "copy") / "job.yaml"
    overrides = {"train.epochs": 1, "matching": "plain"}
    securesplit.run(job, tmp_path / "other", overrides=overrides, in_process=True, quiet=True)
    output = served.start_client("telco", tmp_path / "other/parties/telco").finish(2)
    assert "belongs to run" in output
    assert served.caller.predict(["c0001"])[0].status != "partial"


def test_the_generated_stub_works_and_bad_requests_are_refused(served):
    with Endpoint(served.address, served.identity).channel() as channel:
        predict = CoordinatorStub(channel).Predict
        assert predict(PredictRequest(protocol=1, ids=["c0001"]), timeout=60).rows[0].prediction
        for request, words in (
            (PredictRequest(protocol=2, ids=["a"]), "Upgrade the server"),
            (PredictRequest(protocol=1, ids=["a"] * 5001), "5,000"),
            (PredictRequest(protocol=1, ids=["a"], columns={"age": {}}), "one value for each id"),
        ):
            with pytest.raises(grpc.RpcError, match=words) as refusal:
                predict(request, timeout=60)
            assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT
        health = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(), timeout=60
        )
        assert health.status == health.SERVING


def test_metrics_and_logs_tell_of_the_work_but_hold_no_id(served):
    served.caller.predict(["c0123"])
    with urllib.request.urlopen(f"http://{served.metrics}/metrics", timeout=30) as page:
        metrics = page.read().decode()
    values = dict(line.rsplit(" ", 1) for line in metrics.splitlines() if line[0] != "#")
    assert float(values['securesplit_party_latency_seconds_count{party="bank"}']) > 0
    assert float(values['securesplit_bytes_total{direction="received",party="telco"}']) > 1500 * 32
    messages = [json.loads(line)["message"] for line in served.server.output.splitlines()]
    assert any(one.startswith("bank is serving, with 1,500 ids.") for one in messages)
    assert "c0123" not in metrics + served.server.output


def test_a_party_that_is_down_makes_rows_partial_until_it_is_back(served):
    (before,) = served.caller.predict(["c0002"])
    served.parties["telco"].kill()
    served.parties["telco"].wait(30)
    (during,) = served.caller.predict(["c0002"])
    assert (during.status, during.parties) == ("partial", ("telco",))
    served.parties["telco"] = served.start_client("telco", served.folder / "run/parties/telco")
    served.server.wait_for("telco is serving", 2)
    assert served.caller.predict(["c0002"]) == [before]


@pytest.mark.parametrize("read", [{}, {"decimal": "comma"}], ids=str)
def test_a_callers_numbers_are_not_read_with_the_label_files_decimal_mark(tmp_path, read):
    path = tmp_path / "labels.csv"
    path.write_text("id;age;band\na;25,125;0.5\nb;60,5;1.5\nc;-3,25;0.5\nd;;1.5\n")
    labels = LabelsConfig(path=path, id="id", column="y", read=read | {"categories": ["band"]})
    table = read_table(path, "id", labels.read)
    encoder = TableEncoder.fit(table, np.arange(4))
    given = {"Age": [25.125, 60.5, -3.25, np.nan], "band": [0.5, 1.5] * 2}
    inputs, _ = OwnColumns(encoder.state(), labels).inputs(table.ids, given)
    assert np.array_equal(inputs, encoder.encode(table))
