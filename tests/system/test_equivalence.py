"""Splitting a model, and the transport between its halves, must not change what it learns."""

import pytest
import torch
from support import processes_naming, read_csv, write_lender
from support.deployment import weights
from support.images import write_images
from torch import nn

import securesplit
from securesplit.client.vertical.model import FinishedParty
from securesplit.core.config.loader import load_job
from securesplit.core.inputs.features import read_features
from securesplit.core.inputs.tabular import TableEncoder
from securesplit.core.models.networks import bottom_model, start_at_prior
from securesplit.core.tables.table import read_table
from securesplit.server.model import ServerModel
from securesplit.server.records.rows import read_rows
from securesplit.server.training.trainer import epoch_order

PARTIES = ("bank", "telco")


@pytest.fixture(scope="module")
def networked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("equivalence")
    job = write_lender(folder, defenses=[])
    result = securesplit.run(job, folder / "run", quiet=True)
    return job, folder / "run", result


def weights_of(run):
    weights = dict(ServerModel.load(run).top.state_dict())
    for party in PARTIES:
        stored = FinishedParty.load(run / "parties" / party).weights
        weights |= {f"{party}.{name}": value for name, value in stored.items()}
    return weights


class Ordinary(nn.Module):
    """The whole network in one module, from the same first weights."""

    def __init__(self, bottoms, top):
        super().__init__()
        self.bank, self.telco, self.own, self.head = *bottoms, top.own, top.head

    def forward(self, bank, telco, own):
        nobody_absent = torch.zeros(len(own), 2)
        parts = [self.bank(bank), self.telco(telco), nobody_absent, self.own(own)]
        return self.head(torch.cat(parts, 1))


def test_a_networked_run_learns_the_weights_of_one_ordinary_model(networked):
    job_file, run, result = networked
    job, finished, rows = load_job(job_file), ServerModel.load(run), read_rows(run)
    count = result["rows"]["train"]
    labels = torch.from_numpy(rows.labels[:count])

    def in_run_order(ids, inputs):
        return torch.from_numpy(inputs[[ids.index(id_) for id_ in rows.ids[:count]]])

    inputs, bottoms = [], []
    for party in PARTIES:
        stored, source = dict(FinishedParty.load(run / "parties" / party)), job.parties[party]
        features = read_features(source)
        inputs.append(in_run_order(features.ids, features.encode(stored["preprocessing"])))
        bottoms.append(bottom_model(inputs[-1].shape[1], [16], 8, stored["seed"]))
    table = read_table(job.labels.path, "customer")
    own = TableEncoder.from_state(finished.design.own).encode(table)
    inputs.append(in_run_order(table.ids, own))
    top = ServerModel(job, finished.design, torch.device("cpu")).top
    start_at_prior(top.head, labels.bincount())

    model = Ordinary(bottoms, top)
    first = model.bank[0].weight.clone()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for epoch in range(8):
        for batch in torch.from_numpy(epoch_order(0, epoch, count)).split(32):
            optimizer.zero_grad()
            logits = model(*(columns[batch] for columns in inputs))
            nn.functional.cross_entropy(logits, labels[batch]).backward()
            optimizer.step()

    assert (model.bank[0].weight - first).abs().max() > 0.05
    torch.testing.assert_close(weights_of(run), dict(model.state_dict()), atol=1e-5, rtol=0)


@pytest.mark.parametrize("matching", ["private", "plain"])
def test_the_in_memory_transport_gives_the_same_run_as_grpc(networked, tmp_path, matching):
    job, run, _ = networked
    securesplit.run(job, tmp_path, overrides={"matching": matching}, in_process=True, quiet=True)
    torch.testing.assert_close(weights_of(tmp_path), weights_of(run), atol=0, rtol=0)
    assert read_csv(tmp_path / "predictions.csv") == read_csv(run / "predictions.csv")


def test_another_seed_gives_other_weights(networked, tmp_path):
    job, run, _ = networked
    securesplit.run(job, tmp_path, overrides={"train.seed": 1}, in_process=True, quiet=True)
    ours, theirs = weights_of(tmp_path), weights_of(run)
    assert not any(torch.equal(ours[name], theirs[name]) for name in ours)


def test_the_run_folder_follows_the_contract(networked):
    _, run, result = networked
    assert result["format"] == 1
    assert [result["rows"][split] for split in ("train", "validation", "test")] == [432, 48, 120]
    assert result["auc"] > 0.95
    assert result["detection"]["dropped"] == result["detection"]["honest_dropped"] == 0
    assert result["blamed"] == []
    assert 0 < result["seconds"]["train"] < result["seconds"]["total"]
    assert all(figures["auc"] < result["auc"] - 0.02 for figures in result["worth"].values())
    rows = read_csv(run / "predictions.csv")
    assert ",".join(rows[0]) == "id,prediction,probability,p_late,p_paid,status,parties"
    assert {row["status"] for row in rows} == {"unchecked"}
    truth = {row["customer"]: row["outcome"] for row in read_csv(run.parent / "labels.csv")}
    right = sum(truth[row["id"]] == row["prediction"] for row in rows)
    assert right / 120 == pytest.approx(result["accuracy"])
    assert "c0" not in (run / "audit.jsonl").read_text().split("\n", 1)[1]
    assert not processes_naming(run)


def test_packed_blocks_give_the_same_weights_on_the_wire_as_in_memory(tmp_path):
    job = write_lender(tmp_path, matching="plain", train={"epochs": 2, "wire_bits": 8})
    securesplit.run(job, tmp_path / "wire", quiet=True)
    for bits in (8, 32):
        packed = {"train.wire_bits": bits}
        securesplit.run(job, tmp_path / str(bits), overrides=packed, in_process=True, quiet=True)
    assert torch.equal(weights(tmp_path / "wire"), weights(tmp_path / "8"))
    assert not torch.equal(weights(tmp_path / "wire"), weights(tmp_path / "32"))


def test_conv_bottoms_learn_from_an_imagenette_folder_over_grpc(tmp_path):
    write_images(tmp_path / "train", 20)
    write_images(tmp_path / "val", 3)
    job = {
        "dataset": {"name": "imagenette", "root": tmp_path, "parties": 1, "partition": "strips"},
        "model": {"architecture": "conv", "bottom": []},
        "train": {"epochs": 10},
        "defenses": [],
    }
    assert securesplit.run(job, tmp_path / "run", quiet=True)["accuracy"] == 1
    assert b"0.layers.0.weight" in (tmp_path / "run/parties/p0/model.safetensors").read_bytes()
