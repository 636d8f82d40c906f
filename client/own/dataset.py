"""A party's own tensor or dataset, in place of a table. It is read a batch at a time.

The rest of the client takes each row's number for its inputs, and `Batches` fetches the rows
just before the module.
"""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from securesplit.core import limits
from securesplit.core.errors import InputError
from securesplit.core.ids.keys import as_text
from securesplit.core.inputs.features import Features
from securesplit.core.storage import State

Collate = Callable[[list[Any]], Any]
_HASHED_ROWS = 256
_NO_ROWS = (str, bytes, Mapping, IterableDataset)


class DatasetFeatures(Features):
    def __init__(self, data: Any, ids: Any, collate: Collate | None = None) -> None:
        indexed = hasattr(data, "__getitem__") and hasattr(data, "__len__")
        if not indexed or hasattr(data, "columns") or isinstance(data, _NO_ROWS):
            raise InputError(
                "`ids` goes with a tensor, an array, a list or a Dataset with a length, and "
                f"`data` is a {type(data).__name__}. For a file or a frame, use `id`."
            )
        self.data, self.collate, self.ids = data, collate, _as_text(ids)
        if len(data) != len(self.ids) or not self.ids:
            raise InputError(
                f"`data` has {len(data):,} rows and `ids` {len(self.ids):,}. Give at least one "
                "row, and one id for each."
            )

    def fit(self, rows: NDArray[Any]) -> State:
        return {"dataset": True}

    def encode(self, preprocessing: State) -> NDArray[Any]:
        if "dataset" not in preprocessing:
            raise InputError("The model was trained on a table or on images. Give the same kind.")
        return np.arange(len(self.ids))[:, None]

    def fingerprint(self, inputs: NDArray[np.float32]) -> str:
        """Of a dataset, whose rows may be slow to read or differ each time, only the ids count."""
        digest = hashlib.sha256(super().fingerprint(inputs).encode())
        if isinstance(self.data, Tensor | np.ndarray) and not _is_text(self.data):
            for start in range(0, len(self.ids), _HASHED_ROWS):
                rows = torch.as_tensor(_copied(self.data[start : start + _HASHED_ROWS]))
                digest.update(rows.double().numpy(force=True).tobytes())
        return digest.hexdigest()

    def batch(self, rows: list[int]) -> Any:
        data = self.data
        if isinstance(data, Tensor | np.ndarray) and not (self.collate or _is_text(data)):
            return torch.as_tensor(data[rows]).detach()
        together = getattr(data, "__getitems__", None)
        items = together(rows) if together else [data[row] for row in rows]
        if self.collate:
            return self.collate(items)
        if isinstance(items[0], list):
            return torch.tensor(items)
        batch = default_collate(items)
        return tuple(batch) if isinstance(items[0], tuple) else batch


class Batches:
    """From row numbers to what the module takes."""

    def __init__(self, features: DatasetFeatures) -> None:
        self._features = features

    @property
    def outputs(self) -> Any:
        """One row's shape, in the form of the batch; a flat row's is a number."""

        def shape(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return None
            return part.shape[1] if part.ndim == 2 else tuple(part.shape[1:])

        batch = self._features.batch([0])
        return _each(shape, batch[0] if isinstance(batch, tuple) and len(batch) == 1 else batch)

    def __call__(self, inputs: Tensor) -> Any:
        def moved(part: Any) -> Any:
            if not isinstance(part, Tensor):
                return part
            # NumPy's default type, which no module's weights have.
            return (part.float() if part.dtype == torch.float64 else part).to(inputs.device)

        return _each(moved, self._features.batch(inputs[:, 0].tolist()))


def _each(change: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {name: change(part) for name, part in batch.items()}
    return tuple(map(change, batch)) if isinstance(batch, tuple) else change(batch)


def _is_text(data: Any) -> bool:
    return isinstance(data, np.ndarray) and data.dtype.kind not in "biuf"


def _copied(rows: Any) -> Any:
    """PyTorch takes no array that is read-only or runs backwards."""
    return rows.copy() if isinstance(rows, np.ndarray) else rows


def _as_text(ids: Any) -> list[str]:
    if isinstance(ids, str) or not isinstance(ids, Iterable):
        raise InputError("`ids` lists one id for each row. To name a table's column, use `id`.")
    texts = []
    for row, one in enumerate(ids.tolist() if hasattr(ids, "tolist") else ids):
        for part in one if isinstance(one, tuple | list) else [one]:
            if not isinstance(part, str | int | np.integer):
                raise InputError(
                    f"ids[{row}] is a {type(part).__name__}. Give text or whole numbers, or a "
                    "tuple of them for an id of several columns."
                )
        texts.append(as_text(one))
        if not 0 < len(texts[-1].encode()) <= limits.ID_BYTES:
            raise InputError(f"ids[{row}] is empty or over {limits.ID_BYTES} bytes. Correct it.")
    for repeated, count in Counter(texts).most_common(1):
        if count > 1:
            first = texts.index(repeated)
            raise InputError(
                f"ids[{first}] and ids[{texts.index(repeated, first + 1)}] are the same. Keep one "
                "row for each id."
            )
    return texts
