"""Predictions from the whole model, which every client holds once training is over."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from pydantic import BaseModel
from torch import Tensor, nn

from securesplit.client.folder import Finished, Source
from securesplit.core.config.job import FED_SERVER
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.labelled import read_new_rows
from securesplit.core.models.halves import Halves, whole_model
from securesplit.core.predictions import Prediction
from securesplit.core.storage.run_folder import RunFolder

_ROWS_AT_ONCE = 4096


class Tested(BaseModel):
    """A client's test rows: how many have each class as their label, and as their answer."""

    held: list[int]
    predicted: list[int]
    correct: int


class WholeModel(Finished, Halves):
    counts: list[int]
    source: Source
    halves: dict[str, Tensor]
    tested: Tested | None = None


@torch.no_grad()
def probabilities(model: nn.Module, inputs: Tensor) -> Tensor:
    return torch.cat([model(part).softmax(1) for part in inputs.split(_ROWS_AT_ONCE)])


def predictions(
    model: nn.Module, classes: Sequence[str], ids: Sequence[str], inputs: Tensor
) -> list[Prediction]:
    chances = probabilities(model, inputs)
    return [
        Prediction(id_, classes[best], dict(zip(classes, row, strict=True)), "unchecked")
        for id_, best, row in zip(ids, chances.argmax(1).tolist(), chances.tolist(), strict=True)
    ]


def _predict_file(stored: WholeModel, path: Path | TableConfig) -> list[Prediction]:
    features = read_new_rows(stored.source.at(path), "image" in stored.preprocessing)
    model = whole_model(stored, stored.halves["client"], stored.halves["server"])
    inputs = torch.from_numpy(features.encode(stored.preprocessing))
    return predictions(model, stored.classes, features.ids, inputs)


def holds_whole_model(folder: Path) -> bool:
    owner = Finished.find(folder)
    if owner is None or (owner.mode, owner.party) == ("splitfed", FED_SERVER):
        return False
    return owner.mode != "vertical"


def any_whole_model(folder: Path) -> WholeModel:
    """From a client's folder, or from a local run's, whose clients all have the same."""
    for one in (folder, *sorted(RunFolder(folder).parties.glob("*"))):
        if holds_whole_model(one):
            return WholeModel.load(one)
    raise InputError(
        f"{folder} holds no whole model. Name the folder of a splitfed or U-shaped client that has "
        "finished. No side of a vertical run has the whole model, which is served instead."
    )


def predict_files(
    folders: Mapping[str, Path], files: Mapping[str, Path | TableConfig]
) -> tuple[tuple[str, ...], list[Prediction]]:
    """All clients have the same weights, but each reads its files in its own way."""
    if (unknown := files.keys() - folders.keys()) or not files:
        which = f"There is no model of '{min(unknown)}' here. " if files else ""
        raise InputError(f"{which}Name the rows to predict as in --data {min(folders)}=FILE.")
    models = {name: WholeModel.load(folders[name]) for name in files}
    rows = [row for name, path in files.items() for row in _predict_file(models[name], path)]
    return models[min(files)].classes, rows


def predict_own(
    folder: Path, files: Mapping[str, Path | TableConfig]
) -> tuple[tuple[str, ...], list[Prediction]]:
    return predict_files({Finished.load(folder).party: folder}, files)
