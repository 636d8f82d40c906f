"""A nested state as JSON values, arrays, and notes on the types that JSON lacks.

A place is the list of keys and indices that leads to a value in the JSON.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from securesplit.core.storage import State

Place = list[str | int]

_NUMPY_TYPES = [
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *(f"float{bits}" for bits in (16, 32, 64)),
]
_REBUILD: dict[str, Callable[[Any], Any]] = {
    "dict": dict,
    "set": set,
    "frozenset": frozenset,
    "tuple": tuple,
    "bytes": bytes.fromhex,
    "array": np.asarray,
    "bfloat16": lambda tensor: tensor.bfloat16(),
    **{name: np.dtype(name).type for name in _NUMPY_TYPES},
}


class Unsavable(Exception):
    """A value that would not come back as it was."""


class Flattened:
    def __init__(self, state: State) -> None:
        self.arrays: dict[str, NDArray[Any]] = {}
        """By place, as JSON. `values` has None there. One without a note was a tensor."""
        self.types: list[tuple[Place, str]] = []
        """What to rebuild, inner values first."""
        self.values = self._flatten(state, [], False)

    def _flatten(self, value: Any, place: Place, hashed: bool) -> Any:
        """`hashed` is true within a key or a set's member."""

        def noted(name: str, flat: Any) -> Any:
            self.types.append((place, name))
            return flat

        def each(items: Any, hashed: bool) -> list[Any]:
            return [self._flatten(item, [*place, n], hashed) for n, item in enumerate(items)]

        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, dict) and all(isinstance(key, str) for key in value):
            return {key: self._flatten(item, [*place, key], False) for key, item in value.items()}
        if isinstance(value, dict):
            pairs = [
                [
                    self._flatten(part, [*place, n, side], side == 0)
                    for side, part in enumerate(pair)
                ]
                for n, pair in enumerate(value.items())
            ]
            return noted("dict", pairs)
        if isinstance(value, list | tuple):
            return noted("tuple", each(value, True)) if hashed else each(value, False)
        if isinstance(value, set | frozenset):
            name = "set" if isinstance(value, set) else "frozenset"
            return noted(name, each(sorted(value, key=repr), True))
        if isinstance(value, bytes):
            return noted("bytes", value.hex())
        if isinstance(value, np.generic) and value.dtype.name in _NUMPY_TYPES:
            return noted(value.dtype.name, value.item())
        if type(value) is np.ndarray and value.dtype.name in _NUMPY_TYPES:
            self.arrays[json.dumps(place)] = np.asarray(value, value.dtype.name, order="C")
            return noted("array", None)
        if not hashed and (name := _dense_tensors_type(value)) in (*_NUMPY_TYPES, "bfloat16"):
            # NumPy has no bfloat16, and float32 holds each such value exactly.
            tensor = noted(name, value.float()) if name == "bfloat16" else value
            self.arrays[json.dumps(place)] = np.asarray(tensor.numpy(force=True), order="C")
            return None
        of = f" of {value.dtype}" if hasattr(value, "dtype") else ""
        where = "".join(f"[{step!r}]" for step in place)
        raise Unsavable(f"{where} holds a value of type {type(value).__name__}{of}")


def _dense_tensors_type(value: Any) -> str:
    """Asked last, so that a state without tensors is saved without PyTorch."""
    import torch

    dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return str(value.dtype).removeprefix("torch.") if dense else ""


def restore(values: Any, tensors: dict[str, Any], types: list[tuple[Place, str]]) -> State:
    """The state that was flattened, or a LookupError, a TypeError or a ValueError."""
    root = [values]
    for place, tensor in tensors.items():
        holder, key = _find(root, json.loads(place))
        if holder[key] is not None:
            raise ValueError(f"no tensor belongs at {place}")
        holder[key] = tensor
    for steps, name in types:
        holder, key = _find(root, steps)
        holder[key] = _REBUILD[name](holder[key])
    state: State = root[0]
    return state


def _find(root: list[Any], place: Place) -> tuple[Any, str | int]:
    holder: Any = root
    key: str | int = 0
    for step in place:
        holder, key = holder[key], step
        # Files without type notes have a number as text in the values, and as itself in a place.
        if isinstance(holder, dict) and not isinstance(key, str) and key not in holder:
            text = json.dumps(key)
            items = [(key if name == text else name, item) for name, item in holder.items()]
            holder.clear()
            holder.update(items)
    return holder, key
