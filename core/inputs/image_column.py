"""A party whose table names an image file in each row."""

import logging
import os
from pathlib import Path

import torch

from securesplit.core.config.read_options import option
from securesplit.core.errors import InputError
from securesplit.core.inputs.canvas import Canvas
from securesplit.core.inputs.labelled import WholeImages
from securesplit.core.inputs.pictures import UnreadableImage, read_images
from securesplit.core.inputs.text import read_texts
from securesplit.core.tables.table import Table, listing

log = logging.getLogger(__name__)

FIX = "Set the key images (--images) to the column of paths"
# Each takes four bytes as a model's input.
_MOST_VALUES = 2**31


class ImageColumn(WholeImages):
    def __init__(self, table: Table, name: str) -> None:
        column, size = table.find(name, FIX), table.options.image_size
        if len(table.ids) * 3 * size**2 > _MOST_VALUES:
            raise InputError(
                f"{table.path}: {len(table.ids):,} images of {size} by {size} pixels would take "
                f"over 8 GiB of memory. Use fewer rows, or lower {option('image_size', str(size))}."
            )
        if others := [one for one in table.columns if one != column]:
            log.warning(
                "%s: a party has images or columns, so it leaves out %s. To use them, give this "
                "table to a second party as well.",
                *(table.path, listing(others)),
            )
        files = _files(table, column)
        try:
            images = read_images(files, size)
        except UnreadableImage as error:
            place = table.place(files.index(error.path))
            raise InputError(f"{table.path}, {place}: {error}") from error
        super().__init__(table.path, table.ids, images)
        self.canvas = Canvas.around(torch.arange(images[0].size), images.shape[1:])


def _files(table: Table, column: str) -> list[Path]:
    """All are looked for before any is read, which takes far longer."""
    cells = list(read_texts(table, column))
    folder = table.path.parent if isinstance(table.path, Path) else Path()
    files = [folder / cell for cell in cells]
    # Unlike Path.is_file, this takes a name that is too long, or a closed folder, for no file.
    if lacking := [row for row, found in enumerate(map(os.path.isfile, files)) if not found]:
        row, more = lacking[0], len(lacking) - 1
        what = f"there is no image file {str(files[row])[:300]!r}"
        raise InputError(
            f"{table.path}, {table.place(row)}: {what if cells[row] else f'{column!r} is empty'}"
            f"{f', and {more:,} more rows have no image' if more else ''}. Correct the path, which "
            f"is relative to {folder.absolute()}, or remove the row."
        )
    return files
