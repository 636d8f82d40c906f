"""Benchmark images, from scikit-learn, torchvision or a folder."""

import logging
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.job import DatasetConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.image_folders import labelled_files
from securesplit.core.inputs.pictures import optional, read_images

log = logging.getLogger(__name__)

_FEW_SHADES = 32
_TORCHVISION = {"mnist": "MNIST", "fashion-mnist": "FashionMNIST", "cifar10": "CIFAR10"}
# Where under its root a data set may lie as folders of images.
_UNPACKED = {
    "cifar10": ("cifar10",),
    "cinic10": ("cinic10", "CINIC-10", ""),
    "imagenette": ("imagenette", "imagenette2-160", "imagenette2-320", "imagenette2", ""),
}


@dataclass(frozen=True)
class Images:
    pixels: NDArray[np.uint8]
    """Images x height x width x channels."""
    labels: list[str]
    test_count: int
    """How many of the last images are the published test set; 0 if there is none."""


def load_images(dataset: DatasetConfig) -> Images:
    if dataset.name == "digits":
        return _digits()
    if dataset.root is None:
        raise InputError(f"The dataset '{dataset.name}' needs a folder. Set dataset.root.")
    if dataset.name == "folder":
        return _from_folder(dataset.root, dataset.image_size)
    places = [dataset.root / name for name in _UNPACKED.get(dataset.name, ())]
    if dataset.name == "cifar10" and (dataset.root / "cifar-10-batches-py").exists():
        places = []
    if folder := next((place for place in places if (place / "train").is_dir()), None):
        return _from_folder(folder, dataset.image_size, published=True)
    if dataset.name not in _TORCHVISION:
        raise InputError(
            f"{dataset.name} is not in {dataset.root}. Unpack its archive, and set dataset.root to "
            "the folder that holds train/."
        )
    return _from_torchvision(dataset.name, dataset.root)


def _digits() -> Images:
    """From scikit-learn's file, since importing it for `load_digits` takes over a second."""
    path = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
    rows = np.loadtxt(str(path), np.uint8, delimiter=",")
    return Images(rows[:, :-1].reshape(-1, 8, 8, 1).copy(), list(map(str, rows[:, -1].tolist())), 0)


def _from_torchvision(name: str, root: Path) -> Images:
    source = getattr(optional("torchvision.datasets"), _TORCHVISION[name])
    try:
        train, test = (source(root, train=part, download=True) for part in (True, False))
    except (OSError, RuntimeError) as error:
        raise InputError(
            f"{name} is not in {root} and could not be downloaded ({error}). "
            "Set dataset.root to a folder where torchvision has stored it."
        ) from error
    pixels = np.concatenate([np.asarray(part.data) for part in (train, test)])
    # torchvision calls MNIST's classes "0 - zero" and so on.
    classes = [label.partition(" - ")[0] for label in train.classes]
    labels = [classes[int(target)] for part in (train, test) for target in part.targets]
    return Images(pixels.reshape(*pixels.shape[:3], -1), labels, len(test))


def _from_folder(root: Path, size: int, published: bool = False) -> Images:
    found = labelled_files(root, "dataset.root", published)
    pixels = read_images(found.files, size)
    if pixels.dtype != np.uint8:
        pixels = pixels.round().astype(np.uint8)
        if (shades := int(np.ptp(pixels)) + 1) <= _FEW_SHADES:
            log.warning(
                "A dataset has 8 bits a shade, which leaves the images in %s only %d shades. "
                "Stretch them to their files' full range.",
                *(root, shades),
            )
    return Images(pixels, found.labels, found.test_count)
