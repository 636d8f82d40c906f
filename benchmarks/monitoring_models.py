"""The models that monitoring.py measures with, and their blocks for held-out rows."""

import csv
import gzip
import logging
from dataclasses import dataclass
from pathlib import Path
from statistics import mode

import numpy as np
import torch

import securesplit
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core.config.sides import PartyConfig
from securesplit.defenses import Batch
from securesplit.server.model import ServerModel
from securesplit.server.records.rows import load_test_batch, read_rows
from securesplit.server.training.result import read_result

_PERSON = ["LIMIT_BAL", "SEX", "EDUCATION", "MARRIAGE", "AGE"]
_DELAYS = [f"PAY_{month}" for month in (0, 2, 3, 4, 5, 6)]
_BILLS, _PAID = ([f"{name}_AMT{month}" for month in range(1, 7)] for name in ("BILL", "PAY"))
_FAMILY = ["age", "marital_status", "relationship"]
_CAPITAL = ["capital_gain", "capital_loss"]
FAULTS = ("empty", "constant", "times 100")


@dataclass(frozen=True)
class Layout:
    file: str
    id: str
    label: str
    parties: dict[str, list[str]]
    telling: dict[str, list[str]]
    """The columns that break, for each party that is tried."""


_CREDIT = ("credit-default.csv.gz", "ID", "default.payment.next.month")
LAYOUTS = {
    "credit": Layout(
        *_CREDIT,
        {"person": _PERSON, "delays": _DELAYS, "bills": _BILLS, "paid": _PAID},
        {"delays": _DELAYS, "paid": _PAID},
    ),
    "credit-mixed": Layout(
        *_CREDIT,
        {"person": _PERSON, "history": _DELAYS + _BILLS, "paid": _PAID},
        {"history": _DELAYS},
    ),
    "adult": Layout(
        "adult.csv.gz",
        "id",
        "income",
        {
            "person": [*_FAMILY, "race", "sex", "native_country"],
            "work": ["workclass", "occupation", "hours_per_week", "fnlwgt"],
            "school": ["education", "education_num"],
            "capital": _CAPITAL,
        },
        {"person": _FAMILY, "capital": _CAPITAL},
    ),
}
KINDS = {
    "scores": {"format": 2, "train": {"test_fraction": 0.55}},
    "small": {"format": 2, "train": {"test_fraction": 0.95}},
    "network": {"train": {"test_fraction": 0.55, "epochs": 4}},
}


@dataclass(frozen=True)
class Trained:
    kind: str
    model: ServerModel
    strongest: str
    """The party without which the AUC falls most."""
    held_out: Batch
    broken: dict[tuple[str, str], torch.Tensor]
    """By party and fault: its blocks for the held-out rows."""


def trained(data: Path, folder: Path, table: str, kind: str, seed: int) -> Trained:
    """Trains only what `folder` does not hold yet."""
    layout, run = LAYOUTS[table], folder / f"{table}-{kind}-{seed}"
    if not (cache := run / "broken.npz").exists():
        with gzip.open(data / layout.file, "rt") as file:
            rows = list(csv.DictReader(file))
        files = {
            name: {
                "path": _write(folder / f"{table}-{name}.csv", rows, layout.id, names),
                "id": "id",
            }
            for name, names in {**layout.parties, "labels": [layout.label]}.items()
        }
        labels = files.pop("labels") | {"column": layout.label}
        parties = {name: one | {"reasons": False} for name, one in files.items()}
        job = KINDS[kind] | {"labels": labels, "parties": parties, "matching": "plain"}
        options = {"in_process": True, "quiet": True, "resume": True}
        securesplit.run(job, run, overrides={"train.seed": seed, "device": "cpu"}, **options)
        np.savez(cache, **({} if kind == "small" else _broken_blocks(run, layout, rows)))
    broken = {tuple(key.split(":")): torch.from_numpy(one) for key, one in np.load(cache).items()}
    worth = read_result(run)["worth"]
    strongest = min(worth, key=lambda party: worth[party]["auc"])
    return Trained(kind, ServerModel.load(run), strongest, load_test_batch(run), broken)


def _broken_blocks(run: Path, layout: Layout, rows: list[dict[str, str]]) -> dict[str, np.ndarray]:
    by_id, kept, blocks = {row[layout.id]: row for row in rows}, read_rows(run), {}
    held = [by_id[id_] for id_, split in zip(kept.ids, kept.splits, strict=True) if split == "test"]
    logging.disable(logging.WARNING)
    for party, names in layout.telling.items():
        commonest = {name: mode(row[name] for row in rows) for name in names}
        for fault in FAULTS:
            spoilt = [row | {n: _spoil(row[n], commonest[n], fault) for n in names} for row in held]
            path = _write(run / "broken.csv", spoilt, layout.id, layout.parties[party])
            settings = PartySettings(
                party, PartyConfig(path=path, id="id"), run / "parties" / party, serving=True
            )
            sender = VerticalParty(settings, Hook())._model.sender
            blocks[f"{party}:{fault}"] = sender.serve(np.arange(len(held)))
    return blocks


def _spoil(cell: str, constant: str, fault: str) -> str:
    if fault != "times 100":
        return constant if fault == "constant" else ""
    try:
        return f"{100 * float(cell):.0f}"
    except ValueError:
        return cell


def _write(path: Path, rows: list[dict[str, str]], id_: str, names: list[str]) -> str:
    with path.open("w", newline="") as file:
        lines = ([row[name] for name in (id_, *names)] for row in rows)
        csv.writer(file).writerows([["id", *names], *lines])
    return str(path)
