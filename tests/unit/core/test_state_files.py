"""A state comes back as it was saved, or is refused, and so is a damaged file."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as np_st
from support import ROOT

from securesplit import InputError
from securesplit.core.storage.state import load_state, save_state

shared_folder = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
number_types = st.sampled_from(["bool", "uint8", "int32", "int64", "float16", "float32"])
plain = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
scalars = plain | number_types.map(np.dtype).flatmap(np_st.from_dtype)
keys = st.recursive(
    st.none() | st.integers() | st.text() | st.floats(allow_nan=False) | st.just(np.int64(7)),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner, max_size=2),
    max_leaves=3,
)
arrays = np_st.arrays(number_types, np_st.array_shapes(min_dims=0, min_side=0, max_side=2))
values = st.recursive(
    scalars | arrays | arrays.map(torch.from_numpy) | st.sets(keys, max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=6,
)


def spelt(value):
    """Equal only for equal values of the same types."""
    if isinstance(value, dict):
        return {"pairs": [(spelt(key), spelt(item)) for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return type(value), [spelt(item) for item in value]
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(spelt(item)) for item in value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, repr(value.tolist())
    return repr(value)


@shared_folder
@given(st.dictionaries(keys, values, max_size=3))
@example({"by class": {0: {"mean": torch.ones(2)}, 1: 5, "1": 6}})
@example({(1, ("a", None)): {np.int64(3), 2.5}, True: np.arange(6).reshape(2, 3).T[::-1]})
@example({"brain": torch.tensor([1.5, 3e38]).bfloat16(), "turned": torch.eye(3)[:2].T})
def test_a_state_comes_back_as_it_was(tmp_path, state):
    save_state(tmp_path / "file", "model", state)
    assert spelt(load_state(tmp_path / "file", "model")) == spelt(state)


def test_a_tuple_that_is_no_key_comes_back_as_a_list(tmp_path):
    save_state(tmp_path / "file", "model", {"shape": (2, 3)})
    assert load_state(tmp_path / "file", "model") == {"shape": [2, 3]}


@pytest.mark.parametrize(
    "value",
    [
        collections.deque([1]),
        Path(),
        1j,
        np.array(["a"]),
        np.ma.masked_array([1]),
        np.datetime64("2020-01-01"),
        torch.eye(2).to_sparse(),
        torch.ones(1, dtype=torch.complex128),
        {torch.ones(1): 1},
        torch.nn.ReLU(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_refused_by_its_place_and_the_old_file_stays(value, tmp_path):
    save_state(tmp_path / "file", "model", {"old": 1})
    with pytest.raises(InputError, match=r"\['defenses'\]\[0\]\['seen'\].* holds a value of type"):
        save_state(tmp_path / "file", "model", {"defenses": [{"seen": value}]})
    assert load_state(tmp_path / "file", "model") == {"old": 1}


def test_integer_keys_in_a_file_without_type_notes_are_recovered(tmp_path):
    header = {"format": "1", "kind": "model", "state": json.dumps({"means": {3: [None], 1: None}})}
    tensors = {'["means", 3, 0]': torch.ones(1), '["means", 1]': torch.zeros(1)}
    safetensors.torch.save_file(tensors, tmp_path / "file", header)
    expected = {"means": {3: [torch.ones(1)], 1: torch.zeros(1)}}
    assert spelt(load_state(tmp_path / "file", "model")) == spelt(expected)


def test_an_older_file_keeps_a_type_that_numpy_lacks(tmp_path):
    header = {"format": "1", "kind": "model", "state": json.dumps({"w": None})}
    safetensors.torch.save_file({'["w"]': (w := torch.rand(3).bfloat16())}, tmp_path / "f", header)
    assert spelt(load_state(tmp_path / "f", "model")) == spelt({"w": w})


def outcome(path, data, kind):
    path.write_bytes(data)
    try:
        return spelt(load_state(path, kind))
    except InputError:
        return None


STATE = {"w": [torch.ones(2, 3), torch.zeros(1)], "none": None, "by": {1: {2}}}


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"F32", b"I32"),
        (b"[2,3]", b"[3,2]"),
        (b'[\\"w\\", 1]', b'[\\"none\\"]'),
        (b'\\"set\\"', b'\\"x\\"  '),
        (b'"types"', b'"typos"'),
        (b'"format":"1"', b'"format":"3"'),
    ],
)
def test_the_checksum_covers_names_shapes_and_types(old, new, tmp_path):
    save_state(path := tmp_path / "file", "model", STATE)
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="checksum is wrong"):
        load_state(path, "model")


def test_no_flipped_bit_changes_what_is_loaded(tmp_path):
    save_state(path := tmp_path / "file", "model", STATE)
    whole = path.read_bytes()
    for place in range(len(whole)):
        damaged = bytearray(whole)
        damaged[place] ^= 1 << place % 7
        assert outcome(path, damaged, "model") in (None, spelt(STATE)), place


RELEASED = (ROOT / "tests/fixtures/format-1/finished/server/model.safetensors").read_bytes()


@shared_folder
@given(st.data())
def test_a_damaged_name_in_a_file_without_the_header_checksum_is_refused(tmp_path, data):
    path = tmp_path / "file"
    assert outcome(path, RELEASED, "server's model")
    with safetensors.safe_open(path, "pt") as file:
        name = json.dumps(data.draw(st.sampled_from(sorted(file.keys())))).encode()
    damaged = bytearray(RELEASED)
    place = RELEASED.index(name) + data.draw(st.integers(0, len(name) - 1))
    damaged[place] ^= 1 << data.draw(st.integers(0, 6))
    assert outcome(path, damaged, "server's model") is None
