"""A client's own people, with all their columns and their labels: a table or a folder of images."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.globs import matches
from securesplit.core.inputs.features import PIXELS_SUFFIX, Features, PixelFeatures, TableFeatures
from securesplit.core.inputs.image_folders import files_under, image_files, is_image, labelled_files
from securesplit.core.inputs.images import Images
from securesplit.core.inputs.pictures import read_images
from securesplit.core.storage import State
from securesplit.core.storage.state import load_state, save_state
from securesplit.core.tables.table import Table, open_table
from securesplit.core.tasks.labels import find_classes

_KIND = "file of examples"


@dataclasses.dataclass(frozen=True)
class Examples:
    features: Features
    labels: list[str]
    """Empty text where a row has none."""
    test_count: int = 0
    """How many of the last rows the client has set aside for testing itself."""
    table: Table | None = None
    """The features' columns, unless they are images."""


class WholeImages(PixelFeatures):
    def __init__(self, path: Path | str, ids: list[str], images: NDArray[Any]) -> None:
        self._path, self.ids = path, ids
        self._shape = list(images.shape[1:])
        self._pixels = images.reshape(len(ids), -1)

    def fit(self, rows: NDArray[Any]) -> State:
        if self._pixels.dtype == np.uint8:
            return super().fit(rows) | {"image": self._shape}
        own = self._pixels[rows]
        mean, spread = float(own.mean(dtype=np.float64)), float(own.std(dtype=np.float64))
        scale = {"mean": mean, "spread": spread if spread > 1e-6 else 1.0}
        return {"pixels": own.shape[1], **scale, "image": self._shape}

    def encode(self, preprocessing: State) -> NDArray[np.float32]:
        if (shape := preprocessing.get("image")) != self._shape:
            wanted = f"images of shape {shape}" if shape else "a table"
            raise InputError(
                f"{self._path} holds images of shape {self._shape}, and the model takes {wanted}. "
                "Check the file, and the read option image_size."
            )
        return super().encode(preprocessing)


def write_examples(path: Path, ids: list[str], images: Images) -> None:
    stored = {"ids": ids, "labels": images.labels, "test_count": images.test_count}
    save_state(path, _KIND, stored | {"pixels": torch.from_numpy(images.pixels)})


def read_examples(config: TableConfig, label: str | None, settings: tuple[str, str]) -> Examples:
    """`settings` are what messages call the id column's setting and the label's."""
    if keys := config.reading().keys() & {"text", "images"}:
        raise InputError(f"The key '{min(keys)}' is for the vertical mode. Remove it.")
    path, options = config.path, config.read
    # A table may be a folder of Parquet files.
    if path and path.is_dir() and (label is None or any(map(is_image, files_under(path)))):
        folder = labelled_files(path, "the client's data")
        return Examples(_images(path, folder.files, options), folder.labels, folder.test_count)
    if path and is_image(path):
        raise InputError(f"{path} is one image. To train, name the folder of the classes' folders.")
    if path and path.suffix == PIXELS_SUFFIX:
        stored = load_state(path, _KIND)
        features = WholeImages(path, stored["ids"], stored["pixels"].numpy())
        return Examples(features, stored["labels"], stored["test_count"])
    if label is None:
        raise InputError(f"{config} is a table. Set {settings[1]} to its column of labels.")
    table = open_table(config.model_copy(update={"id": config.id or "id"}), settings[0])
    column = table.find(label, f"Set {settings[1]} to the column to predict")
    found = find_classes(table, column, settings[1], least=1)
    others = dataclasses.replace(table, columns=[one for one in table.columns if one != column])
    names = [*found.classes, ""]
    labels = [names[target] for target in found.targets]
    return Examples(TableFeatures(others), labels, table=others)


def read_new_rows(config: TableConfig, images: bool) -> Features:
    """Rows to predict, which need no labels. `images` is whether the model takes those."""
    path, options, hint = config.path, config.read, "its header, as trained,"
    if path is None:
        if images:
            raise InputError(f"The model was trained on images, and {config} is a table.")
        return TableFeatures(open_table(config, hint))
    if path.suffix == PIXELS_SUFFIX:
        return read_examples(config, None, ("", "")).features
    if not matches(path):
        raise InputError(f"There is no file {path}. Check the path.")
    if not images:
        if any(map(is_image, files_under(path) if path.is_dir() else [path])):
            raise InputError(f"The model was trained on tables, and {path} holds images.")
        return TableFeatures(open_table(config, hint))
    if path.is_dir():
        if not (files := image_files(path)):
            raise InputError(f"There are no images in {path}. Check the path.")
        return _images(path, files, options)
    if not is_image(path):
        raise InputError(
            f"The model was trained on images, and {path} is in no image format that is read. "
            "Name an image, such as a PNG or JPEG file, or a folder of them."
        )
    return _images(path.parent, [path], options)


def _images(root: Path, files: list[Path], options: ReadOptions) -> WholeImages:
    ids = [file.relative_to(root).as_posix() for file in files]
    return WholeImages(root, ids, read_images(files, options.image_size))
