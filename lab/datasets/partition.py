"""Turns a benchmark into what a deployment has: a label file and one file a party."""

import csv
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.job import DatasetConfig, Job
from securesplit.core.config.sides import LabelsConfig, PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.inputs.features import PIXELS_SUFFIX, write_pixels
from securesplit.core.inputs.images import Images, load_images
from securesplit.core.inputs.labelled import write_examples
from securesplit.core.seeds import generator
from securesplit.lab.datasets.horizontal import deal


def partition(shape: tuple[int, ...], dataset: DatasetConfig, seed: int) -> list[NDArray[np.int64]]:
    """Each party's positions in a flattened height x width x channels image."""
    positions = np.arange(np.prod(shape)).reshape(shape)
    if dataset.partition == "strips":
        # Columns from the middle outwards, where the common ones are taken from.
        units = np.abs(np.arange(shape[1]) - shape[1] / 2).argsort(stable=True)
    else:
        units = generator(seed, "partition").permutation(positions.size)
    if dataset.parties > len(units):
        raise InputError(f"These images can be split {len(units)} ways. Lower dataset.parties.")
    overlap = dataset.overlap
    count = round(overlap * len(units) / (dataset.parties * (1 - overlap) + overlap))
    common, rest = units[:count], units[count:]
    if dataset.partition == "strips":
        strips = np.array_split(np.sort(rest), dataset.parties)
        return [positions[:, np.union1d(common, strip)].ravel() for strip in strips]
    return [np.union1d(common, share) for share in np.array_split(rest, dataset.parties)]


def write_party_files(
    job: Job, folder: Path, load: Callable[[DatasetConfig], Images] = load_images
) -> Job:
    """Write the job's dataset into `folder`, and return the same job on those files."""
    if job.dataset is None:
        return job
    images = load(job.dataset)
    count = len(images.labels)
    ids = [f"{number:0{len(str(count))}}" for number in range(count)]
    folder.mkdir(parents=True, exist_ok=True)
    written = on_files(job, folder, images.test_count > 0)
    if job.horizontal:
        _write_whole_images(images, ids, deal(images, job.dataset, job.train.seed), written)
        return written
    shares = partition(images.pixels.shape[1:], job.dataset, job.train.seed)
    for party, share in zip(written.parties.values(), shares, strict=True):
        assert party.path
        write_pixels(party.path, ids, images.pixels, share)
    splits = ["train"] * (count - images.test_count) + ["test"] * images.test_count
    assert written.labels and written.labels.path
    with written.labels.path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(
            [("id", "label", "split"), *zip(ids, images.labels, splits, strict=True)]
        )
    return written


def _write_whole_images(
    images: Images, ids: list[str], shares: list[NDArray[np.int64]], job: Job
) -> None:
    for party, share in zip(job.parties.values(), shares, strict=True):
        assert party.path
        tests = int((share >= len(ids) - images.test_count).sum())
        own = Images(images.pixels[share], [images.labels[row] for row in share], tests)
        write_examples(party.path, [ids[row] for row in share], own)


def on_files(job: Job, folder: Path, has_test_set: bool) -> Job:
    """The job as it reads what `write_party_files` puts in `folder`."""
    paths = {name: folder / f"{name}{PIXELS_SUFFIX}" for name in job.party_names}
    parties = {name: PartyConfig(path=path, id="id") for name, path in paths.items()}
    if job.horizontal:
        return job.model_copy(update={"dataset": None, "parties": parties})
    return job.model_copy(
        update={
            "dataset": None,
            "labels": LabelsConfig(path=folder / "labels.csv", id="id", column="label"),
            "parties": parties,
            "train": job.train.model_copy(update={"test_column": "split"} if has_test_set else {}),
            "matching": job.id_matching,
        }
    )
