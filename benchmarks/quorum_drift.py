"""Honest parties whose data shifts, in training and after it."""

import csv
import logging
from logging.handlers import BufferingHandler
from pathlib import Path

import torch
from quorum_cells import SHIFTS, START_EPOCH
from torch import Tensor

import securesplit
from securesplit.attacks import Attack
from securesplit.core.config.sides import PartyConfig
from securesplit.core.inputs.features import read_features
from securesplit.core.options import Options


class ShiftOptions(Options):
    shift: str
    folder: Path


class Shift(Attack):
    """Goes over to the shifted file halfway through training, and keeps its preprocessing."""

    options_type = ShiftOptions
    _shifted = False

    def train(self, rows: Tensor, step: int, epoch: int) -> Tensor:
        if epoch >= START_EPOCH and not self._shifted:
            self._shifted = True
            old, new = (
                read_features(PartyConfig(path=self.options.folder / f"{name}.csv", id="ID"))
                for name in (self.seat.name, self.options.shift)
            )
            assert new.ids == self.seat.ids
            encoded = new.encode(old.fit(self.seat.train_rows.cpu().numpy()))
            self.seat.features.copy_(torch.from_numpy(encoded))
        return self.embed(rows)


def after_training(run: Path, folder: Path) -> dict[str, dict[str, object]]:
    """`predict` on the test rows with each shift: who is said to drift, and the suspect share."""
    with (run / "predictions.csv").open(encoding="utf-8-sig") as file:
        wanted = {"ID"} | {row["id"] for row in csv.DictReader(file)}
    parties = [f"p{index}" for index in range(4)]
    for name in (*parties, *SHIFTS):
        lines = (folder / f"{name}.csv").read_text().splitlines(keepends=True)
        (run / f"{name}.csv").write_text("".join(x for x in lines if x.split(",")[0] in wanted))
    found: dict[str, dict[str, object]] = {}
    logger = logging.getLogger("securesplit.lab.local.predict")
    for shift, party in {"nothing": "", **SHIFTS}.items():
        warnings = BufferingHandler(100)
        logger.addHandler(warnings)
        files = {name: run / f"{shift if name == party else name}.csv" for name in parties}
        rows = securesplit.predict(run, files)
        logger.removeHandler(warnings)
        said = [record.getMessage() for record in warnings.buffer]
        found[shift] = {
            "drifting": [name for name in parties if any(name in line for line in said)],
            "suspect": sum(row.status == "suspect" for row in rows) / len(rows),
        }
    return found
