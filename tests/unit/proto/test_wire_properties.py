"""Properties of the codec and of the two ends of a stream."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import fuzzing
from support.fuzzing import decode, same

from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.proto import codec
from securesplit.proto import messages as m
from securesplit.proto.wire_pb2 import PartyFrame, ServerFrame

FLOATS_A_CHUNK = limits.CHUNK_BYTES // 4


class Pick:
    def __init__(self, data):
        self._draw = data.draw

    def number(self, low, high):
        return self._draw(st.integers(low, high))

    def bytes(self, most):
        return self._draw(st.binary(max_size=most))


@given(
    rows=st.integers(0, 5) | st.sampled_from([FLOATS_A_CHUNK + shift for shift in (-1, 0, 1)]),
    width=st.integers(0, 3),
    ticket=st.integers(0, 2**64 - 1),
    order=st.sampled_from("CF"),
)
def test_any_bit_pattern_arrives_as_it_was_sent(rows, width, ticket, order):
    bits = np.random.default_rng(ticket).integers(2**32, size=(rows, width), dtype=np.uint32)
    block = np.asarray(bits.view(np.float32), order=order)
    for kind, frame_type in ((m.Embedding, PartyFrame), (m.Gradient, ServerFrame)):
        frames = list(codec.encode(kind(ticket, block)))
        # The library leaves out a tensor's data when there is none.
        again = [frame_type.FromString(frame).SerializeToString() for frame in frames]
        assert again == frames or not block.size
        assert max(map(len, frames)) < limits.CHUNK_BYTES + 100
        assert same(decode(frames, frame_type), kind(ticket, block))


@given(st.integers(1, 2**32 - 1), st.integers(17, 2**32 - 1))
def test_a_tensor_above_the_allowance_is_refused_on_its_first_frame(rows, width):
    frame = PartyFrame(embedding={"block": {"type": "TYPE_FLOAT32", "shape": [rows, width]}})
    with pytest.raises(ProtocolError, match=f"{4 * rows * width:,} bytes, above the 64 allowed"):
        codec.Decoder(PartyFrame, 64).feed(frame.SerializeToString())


@settings(max_examples=300)
@given(st.data())
def test_the_decoder_takes_any_frames(data):
    fuzzing.check_codec(Pick(data))


@settings(max_examples=300)
@given(st.data())
def test_the_server_takes_any_party(data):
    fuzzing.check_server(Pick(data))


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    return fuzzing.Client(tmp_path_factory.mktemp("client"))


@settings(max_examples=200)
@given(st.data())
def test_a_client_takes_any_server(client, data):
    client.check(Pick(data))
