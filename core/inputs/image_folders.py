"""Which files of a folder are images, and which class and split each belongs to."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

from securesplit.core.errors import InputError
from securesplit.core.tables.table import listing

log = logging.getLogger(__name__)

_IMAGES = {
    *(".apng", ".avif", ".bmp", ".dib", ".gif", ".j2k", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg"),
    *(".mpo", ".pbm", ".pcx", ".pfm", ".pgm", ".png", ".pnm", ".ppm", ".psd", ".qoi", ".tga"),
    *(".tif", ".tiff", ".webp"),
}
# Notes, annotations and thumbnail caches, which nobody expects to be read.
_NOTES = {".aae", ".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml"}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LAYOUT = "CLASS/IMAGE, or as train/CLASS/IMAGE and test/CLASS/IMAGE"


@dataclass(frozen=True)
class LabelledFiles:
    files: list[Path]
    labels: list[str]
    test_count: int
    """How many of the last are for testing."""


def is_image(path: PurePath) -> bool:
    return path.suffix.lower() in _IMAGES


def files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """At any depth and through links, without hidden files or a NAS's thumbnails."""
    if (real := folder.resolve()) in above:
        return
    try:
        entries = sorted(folder.iterdir())
    except OSError as error:
        raise InputError(f"Cannot list {folder} ({error.strerror}). Check its rights.") from error
    for path in entries:
        if not path.name.startswith((".", "@eaDir")):
            yield from files_under(path, (*above, real)) if path.is_dir() else [path]


def image_files(folder: Path) -> list[Path]:
    files = [path for path in files_under(folder) if path.suffix.lower() not in _NOTES]
    others = [path for path in files if not is_image(path)]
    _warn_of_skipped(others, "in no image format that is read", "Save any pictures as PNG or JPEG")
    return list(filter(is_image, files))


def _warn_of_skipped(files: list[Path], why: str, fix: str) -> None:
    if files:
        count = "1 file that is" if len(files) == 1 else f"{len(files):,} files that are"
        log.warning("Skipped %s %s, such as %s. %s.", count, why, files[0], fix)


def labelled_files(root: Path, setting: str, published: bool = False) -> LabelledFiles:
    """Validation images are for testing if no others are. Otherwise they join the training
    images, from which a run draws its own, unless the data set is `published` with its splits."""
    places = {path: path.relative_to(root).parts for path in image_files(root)}
    splits = _split_folders(list(places.values()))
    parts: defaultdict[str, dict[Path, str]] = defaultdict(dict)
    skipped, direct = [], False
    for path, place in places.items():
        split = splits.get(place[0])
        below = place[1:] if split else place
        if len(below) < 2 or (not split and "train" in splits.values()):
            skipped.append(path)
        else:
            parts[split or "train"][path] = below[0]
            direct |= len(below) == 2
    if not parts:
        raise InputError(
            f"There are no images in folders of classes in {root}. Set {setting} to a folder laid "
            f"out as {_LAYOUT}."
        )
    _warn_of_skipped(skipped, "in no class's folder", f"Lay the images out as {_LAYOUT}")
    train, test = parts["train"], parts["test"] or parts.pop("validation", {})
    train |= {} if published else parts["validation"]
    test_count, labels = len(test) if train else 0, train | test
    if not direct:
        log.warning(
            "%s: every image is in a folder within its class's, if the classes are %s. If they "
            "are not, lay the images out as %s.",
            *(root, listing(sorted(set(labels.values()))), _LAYOUT),
        )
    return LabelledFiles(list(labels), list(labels.values()), test_count)


def _split_folders(places: list[tuple[str, ...]]) -> dict[str, str]:
    """The top folders that hold a split, and not a class that is called "train" or "valid"."""
    below: defaultdict[str, list[tuple[str, ...]]] = defaultdict(list)
    for top, *rest in places:
        if rest:
            below[top].append(tuple(rest))
    named = {top: _SPLITS[top.lower()] for top in below if top.lower() in _SPLITS}
    classes = {top: [place[0] for place in below[top] if len(place) > 1] for top in named}
    nested = {top: split for top, split in named.items() if 2 * len(classes[top]) > len(below[top])}
    if "train" in nested.values() or len(named) == len(below):
        return {top: split for top, split in named.items() if nested}
    return {top: split for top, split in nested.items() if below.keys() & set(classes[top])}
