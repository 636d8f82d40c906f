"""A score model over gRPC: crashes, serving, a partner's preview, and a refit on a server."""

import json

import pytest
from support import audit_events, command, free_address, read_csv, wait_until
from support.deployment import Crash
from support.scoring import train, write_applicants

import securesplit
from securesplit.client.participant import Participant
from securesplit.core.config.loader import load_job
from securesplit.lab.local.cluster import Cluster
from securesplit.lab.local.in_process import train_in_process
from securesplit.lab.local.process import SERVER
from securesplit.proto import messages as m

ROUND_TRIPS = 11


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    job = write_applicants(tmp_path_factory.mktemp("applicants"), 300)
    train(job, job.with_name("whole"))
    return job


def same_answers(run, job):
    return read_csv(run / "predictions.csv") == read_csv(job.with_name("whole") / "predictions.csv")


@pytest.mark.parametrize("request_number", range(ROUND_TRIPS))
def test_a_crash_at_any_request_resumes_to_the_same_model_on_the_same_noise(
    job, request_number, tmp_path, monkeypatch
):
    handle, requests, targets = Participant.handle, [], set()

    def failing(party, message):
        answer = handle(party, message)
        if party.name == "bank" and isinstance(message, m.Fit):
            targets.add(message.block.tobytes())
        if party.name == "bank" and answer:
            requests.append(message)
            if len(requests) == request_number + 1:
                raise Crash
        return answer

    monkeypatch.setattr(Participant, "handle", failing)
    with pytest.raises(Crash):
        train_in_process(load_job(job), tmp_path, {})
    train_in_process(load_job(job), tmp_path, {})
    assert same_answers(tmp_path, job) and len(targets) == 1


def test_killed_processes_come_back_to_the_same_model(job, tmp_path):
    run, capped = tmp_path / "run", {"parties.bank.max_exposure": {"debt": 0.3}}
    train(job, tmp_path / "whole", capped)
    with Cluster(load_job(job, capped), run, tmp_path, None) as cluster:
        cluster.start_all()
        for victim, due in (
            ("bank", (run / "parties/bank/checkpoints").exists),
            (SERVER, lambda: audit_events(run, "fault")),
        ):
            wait_until(due)
            cluster.processes[victim].popen.kill()
            assert cluster.processes[victim].wait(30)
            cluster.start(victim)
        cluster.wait()
    assert same_answers(run, tmp_path / job.name)
    assert not same_answers(run, job), "the cap changes them"


def test_a_partner_joins_a_refit_and_then_serves_beside_one_that_never_trained_again(
    job, start, without_torch, tmp_path
):
    """It does all of this without PyTorch."""
    first, second, address = tmp_path / "first", tmp_path / "second", free_address()
    train(job, first, {"parties": {"bank": {"path": "bank.csv", "id": "id"}}})

    def client(name, folder, *flags):
        data = ["--data", job.with_name(f"{name}.csv"), "--out", folder / "parties" / name]
        return [
            "client",
            "--server",
            address,
            "--insecure",
            "--allow-plain-ids",
            "--name",
            name,
            *data,
            *flags,
        ]

    serving = ["server", job, "--listen", address, "--insecure", "--out", second]
    server = start(*serving, "--refit", first)
    preview = command(*client("telco", second, "--preview"), env=without_torch).stdout
    assert "score model" in preview and "epsilon = 1." in preview and "sends one score" in preview
    assert "At worst, the operator could recover 2 of 2 columns" in preview
    start(*client("telco", second, "--max-exposure=calls=0.5"), env=without_torch).finish()
    audited = json.loads((second / "parties/telco/exposure.json").read_text())
    assert audited["columns"]["plan"] > 0.5 and not audited["estimate"]
    server.finish()
    assert json.loads((second / "result.json").read_text())["worth"].keys() == {"bank", "telco"}

    server = start(*serving, "--serve")
    bank = start(*client("bank", first, "--serve", "--reasons"), env=without_torch)
    start(*client("telco", second, "--serve"))
    bank.wait_for("answer prediction requests")
    server.wait_for("is serving", times=2)
    tested = read_csv(second / "predictions.csv")
    with securesplit.Client(address, insecure=True) as caller:
        rows = caller.predict([line["id"] for line in tested])
    for row, line in zip(rows, tested, strict=True):
        assert (row.prediction, "; ".join(row.reasons)) == (line["prediction"], line["reasons"])
        served = [row.contributions["telco"], row.low, row.baseline]
        assert served == pytest.approx(
            [float(line[key]) for key in ("contribution_telco", "low", "baseline")], abs=1e-5
        )
    assert any("bank: debt" in line["reasons"] for line in tested)
    assert not any("telco: " in line["reasons"] for line in tested)
