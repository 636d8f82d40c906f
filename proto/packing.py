"""Blocks in 16 or 8 bits a value, for slow links.

A packed row is its scale as a float32, and then its values as whole multiples of that. With a
scale for each row, tiny gradients keep their precision and one huge row coarsens no other.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

PACKED = (16, 8)


def row_type(width: int, bits: int) -> np.dtype[Any]:
    return np.dtype([("scale", "<f4", (1,)), ("steps", f"<i{bits // 8}", (width,))])


def pack(block: NDArray[np.float32], bits: int) -> NDArray[np.uint8]:
    most = 2 ** (bits - 1) - 1
    rows = np.empty(len(block), row_type(block.shape[1], bits))
    # Rounded down, so that no value comes back larger than the row's largest.
    scales = np.nextafter(np.abs(block).max(1, keepdims=True) / np.float32(most), np.float32(0))
    rows["scale"] = scales
    rows["steps"] = np.rint(block / np.where(scales > 0, scales, 1)).clip(-most, most)
    return rows.view(np.uint8).reshape(len(block), rows.itemsize)


def unpack(packed: NDArray[np.uint8], width: int, bits: int) -> NDArray[np.float32]:
    """A peer's scale may be anything, so the values need checking as any block's do."""
    rows = packed.view(row_type(width, bits))[:, 0]
    with np.errstate(all="ignore"):
        return np.asarray(rows["steps"] * rows["scale"], np.float32)
