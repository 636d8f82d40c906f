"""`securesplit.Party` against a real server, under mutual TLS."""

import asyncio
import copy
import runpy
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from support import ROOT, read_csv, wait_until
from support.deployment import At, Deployment, faults, lender, steps_of, weights
from torch import nn

import securesplit
from securesplit.cli.invite import invite
from securesplit.client.vertical.model import FinishedParty
from securesplit.lab.local import in_process
from securesplit.lab.local.folders import party_seed

EXAMPLE = ROOT / "examples" / "own_model.py"


def test_the_example_survives_a_kill_with_the_same_weights(tmp_path, monkeypatch):
    assert len(EXAMPLE.read_text().splitlines()) <= 30
    job = lender(tmp_path, {"matching": "private"})
    monkeypatch.chdir(tmp_path)
    with Deployment(job, tmp_path) as site:
        keys = site.certificates
        invite(site.address, ["telco"], None, keys / "server", keys / "authority")
        early = securesplit.Party("telco.csv", invite="telco.invite", out="telco-run", quiet=True)
        waiting = early.train(wait=False)
        early.stop()
        assert "Stopped" in str(waiting.exception(60))

        server = site.server()
        with subprocess.Popen([sys.executable, EXAMPLE]) as example:
            try:
                site.client("bank", At(25, example.kill))
                assert example.wait(200) == -signal.SIGKILL
            finally:
                example.kill()
        runpy.run_path(str(EXAMPLE), run_name="__main__")
        server.result(200)
    assert [party for party, *_ in faults(site.run)] == ["telco"]
    assert steps_of(site.run, "rollback")

    # The example drew a secret seed, which the undisturbed run is lent.
    seeds = {
        "telco": FinishedParty.load(tmp_path / "telco-run").seed,
        "bank": party_seed(job, "bank"),
    }
    monkeypatch.setattr(in_process, "party_seed", lambda _, name: seeds[name])
    same = lender(tmp_path, {"parties.telco.model": f"{EXAMPLE}:build"})
    in_process.train_in_process(same, tmp_path / "undisturbed", {})
    shutil.copytree(tmp_path / "telco-run", site.run / "parties" / "telco")
    assert torch.equal(weights(site.run), weights(tmp_path / "undisturbed"))


class Balances(torch.utils.data.Dataset):
    """Each balance as a 2 x 3 grid of its digits."""

    def __init__(self, rows):
        self._digits = [[*map(int, f"{round(float(row['balance'])):06}")] for row in rows]

    def __len__(self):
        return len(self._digits)

    def __getitem__(self, row):
        return torch.tensor(self._digits[row]).view(2, 3)


def test_parties_train_and_serve_from_a_notebook(tmp_path, start):
    job, rows = lender(tmp_path), read_csv(tmp_path / "bank.csv")
    torch.manual_seed(0)
    layers = nn.Embedding(10, 4), nn.Flatten(), nn.BatchNorm1d(24), nn.Dropout(0.1)
    net = nn.Sequential(*layers, nn.Linear(24, 8))
    untrained = copy.deepcopy(net)

    with Deployment(job, tmp_path) as site:

        def party(name, data, **more):
            dialling = {"server": site.address, "identity": site.certificates / "parties" / name}
            more = {"allow_plain_ids": True, "exposure": False, "quiet": True, "seed": 1} | more
            return securesplit.Party(data, name=name, out=tmp_path / name, **dialling, **more)

        ids = [row["customer"] for row in rows]
        bank = party("bank", Balances(rows), ids=ids, model=net)
        telco = party("telco", tmp_path / "telco.csv", id="customer")
        waiting = bank.train(wait=False)
        with pytest.raises(securesplit.InputError, match="still training"):
            bank.serve()
        bank.stop()
        assert "Stopped" in str(waiting.exception(60))

        server = site.server()
        wary = party("telco", tmp_path / "telco.csv", id="customer", max_width=4)
        assert "8 numbers" in wary.preview()

        async def cell():
            both = bank.train(resume=True, wait=False), telco.train()
            return [one.result(200) for one in both]

        asyncio.run(cell())
        result = server.result(200)
    assert result["worth"]["telco"]["auc"] > result["alone"]["auc"] + 0.02
    assert not net[0].weight.equal(untrained[0].weight)

    keys = ("--identity", site.certificates / "server", "--set", "matching=plain")
    flags = ("--serve", "--out", site.run, "--listen", site.address)
    serving = start("server", tmp_path / "job.yaml", *flags, *keys)
    ends = [one.serve(wait=False) for one in (bank, telco)]
    serving.wait_for("is serving", 2)
    tested = read_csv(site.run / "predictions.csv")
    with securesplit.Client(site.address, identity=site.certificates / "caller") as caller:
        served = caller.predict([row["id"] for row in tested])
    for row, answer in zip(tested, served, strict=True):
        assert answer.probability == pytest.approx(float(row["probability"]), abs=1e-4)
    bank.stop(), telco.stop()
    wait_until(lambda: all(one.done() for one in ends))
    assert [one.exception() for one in ends] == [None, None]
