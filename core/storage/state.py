"""Models, checkpoints and ledgers on disk: safetensors with a JSON header, written atomically.

A state of arrays is saved and loaded without PyTorch, which only a tensor brings.
"""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from securesplit.core.errors import InputError
from securesplit.core.files import write_atomically
from securesplit.core.storage import State
from securesplit.core.storage.flattening import Flattened, Unsavable, restore

FORMAT = 1
# Files from before it lack this entry, and readers from before it pass over it.
_HEADER_CHECKSUM = "header_checksum"
# The names in safetensors, and those in NumPy and PyTorch.
_TYPES = {
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


class _Entry(NamedTuple):
    type: str
    shape: tuple[int, ...]
    data: Any

    def array(self) -> Any:
        return np.frombuffer(self.data, self.type).reshape(self.shape)

    def tensor(self) -> Any:
        import torch

        dtype = getattr(torch, self.type)
        if not self.data:
            return torch.empty(self.shape, dtype=dtype)
        # A copy is aligned as the saved tensor was, which the last bit of a product may hang on.
        return torch.frombuffer(self.data, dtype=dtype).reshape(self.shape).clone()


def save_state(path: Path, kind: str, state: State, version: int = FORMAT) -> None:
    """Replace `path` with `state`. A failed save leaves the previous file as it was."""
    try:
        flat = Flattened(state)
    except Unsavable as error:
        raise InputError(
            f"Cannot save the {kind} {path}: {error}. Have the plug-in's `state` return only "
            "tensors, NumPy numbers and arrays, Python numbers, text, bytes, None, and dicts, "
            "lists and sets of these."
        ) from error
    header = {"format": str(version), "kind": kind, "state": json.dumps(flat.values)}
    if flat.types:
        header["types"] = json.dumps(flat.types)
    entries = {place: _Entry(one.dtype.name, one.shape, one) for place, one in flat.arrays.items()}
    header["checksum"] = _checksum(header["state"], entries)
    header[_HEADER_CHECKSUM] = _header_checksum(header, entries)
    write_atomically(path, safetensors.numpy.save(flat.arrays, metadata=header))


def load_state(path: Path, kind: str) -> State:
    """Read what `save_state` wrote. Tensors come back on the CPU, and tuples as lists, unless
    they are keys or members of a set."""
    return load_versioned(path, kind, FORMAT)[1]


def load_versioned(path: Path, kind: str, newest: int) -> tuple[int, State]:
    try:
        header, entries = _read(path)
    except FileNotFoundError as error:
        raise InputError(f"There is no {kind} at {path}. Check the path.") from error
    except (OSError, KeyError, ValueError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is not a whole {kind} ({error}). Restore it.") from error
    damaged = InputError(f"{path} is damaged: its checksum is wrong. Restore it.")
    if header.pop(_HEADER_CHECKSUM, None) not in (None, _header_checksum(header, entries)):
        raise damaged
    if header.get("kind") != kind:
        raise InputError(f"{path} is not a SecureSplit {kind}. Check the path.")
    if header.get("format") not in [str(n) for n in range(1, newest + 1)]:
        raise InputError(
            f"{path} has format {header.get('format')}, and this version reads {newest}. "
            "Upgrade SecureSplit."
        )
    try:
        if "checksum" in header and header["checksum"] != _checksum(header["state"], entries):
            raise damaged
        types = json.loads(header.get("types", "[]"))
        arrays = {json.dumps(place) for place, name in types if name == "array"}
        filled = {
            place: one.array() if place in arrays else one.tensor()
            for place, one in entries.items()
        }
        state = restore(json.loads(header["state"]), filled, types)
    except (LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it.") from error
    return int(header["format"]), state


def _read(path: Path) -> tuple[dict[str, str], dict[str, _Entry]]:
    data = path.read_bytes()
    entries = {
        place: _Entry(_TYPES[one["dtype"]], tuple(one["shape"]), one["data"])
        for place, one in safetensors.deserialize(data)
    }
    # The file begins with the length of its JSON.
    described = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return described.get("__metadata__") or {}, entries


def _checksum(values: str, entries: dict[str, _Entry]) -> str:
    checksum = zlib.crc32(values.encode())
    for place in sorted(entries):
        checksum = zlib.crc32(entries[place].data, checksum)
    return f"{checksum:08x}"


def _header_checksum(header: dict[str, str], entries: dict[str, _Entry]) -> str:
    layout = {place: [f"torch.{one.type}", *one.shape] for place, one in entries.items()}
    return f"{zlib.crc32(json.dumps([header, layout], sort_keys=True).encode()):08x}"
