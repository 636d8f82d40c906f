"""Messages to frames and back. It does no I/O, and trusts nothing that it decodes."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.proto import messages, wire_pb2
from securesplit.proto.messages import TENSOR_FIELDS, Message
from securesplit.proto.wire_pb2 import PartyFrame, ServerFrame, Tensor

_WIRE_TYPES = {
    np.dtype("<f4"): Tensor.TYPE_FLOAT32,
    np.dtype("<u4"): Tensor.TYPE_UINT32,
    np.dtype("u1"): Tensor.TYPE_UINT8,
}
_BODY_NUMBERS = {
    field.message_type.name: field.number
    for frame in ("PartyFrame", "ServerFrame")
    for field in wire_pb2.DESCRIPTOR.message_types_by_name[frame].fields
    if field.message_type
}
# The same in both kinds of frame.
_CHUNK_NUMBER = PartyFrame.CHUNK_FIELD_NUMBER

_Bytes = bytes | bytearray | memoryview


def encode(message: Message) -> Iterator[bytes]:
    """The serialised frames of a message: one, and then its tensor's further chunks."""
    name = type(message).__name__
    body_type, values = getattr(wire_pb2, name), dict(vars(message))
    for enum in values.keys() & {"purpose", "outcome"}:
        values[enum] = f"{enum}_{values[enum]}".upper()
    tensor: list[_Bytes] = []
    data = memoryview(b"")
    for field in values.keys() & TENSOR_FIELDS.keys():
        dtype, array = TENSOR_FIELDS[field][0], values.pop(field)
        data = np.ascontiguousarray(array, dtype).reshape(-1).view(np.uint8).data
        described = Tensor(type=_WIRE_TYPES[dtype], shape=array.shape).SerializeToString()
        first = _field(Tensor.DATA_FIELD_NUMBER, data[: limits.CHUNK_BYTES])
        tensor = _field(body_type.DESCRIPTOR.fields_by_name[field].number, described, *first)
    yield b"".join(_field(_BODY_NUMBERS[name], body_type(**values).SerializeToString(), *tensor))
    for start in range(limits.CHUNK_BYTES, len(data), limits.CHUNK_BYTES):
        yield b"".join(_field(_CHUNK_NUMBER, data[start : start + limits.CHUNK_BYTES]))


def _field(number: int, *parts: _Bytes) -> list[_Bytes]:
    """A length-delimited protobuf field, still in parts. The library would copy a tensor's data
    four times on its way into a frame."""
    head = bytearray()
    for value in (number << 3 | 2, sum(map(len, parts))):
        while value > 0x7F:
            head.append(value & 0x7F | 0x80)
            value >>= 7
        head.append(value)
    return [head, *parts]


class Decoder:
    """Rebuilds one message. A tensor above `max_bytes` is refused on its description alone."""

    def __init__(self, frame_type: type[PartyFrame | ServerFrame], max_bytes: int) -> None:
        self._frame_type = frame_type
        self._max_bytes = max_bytes
        self._kind: type[Message] | None = None
        self._values: dict[str, Any] = {}
        self._tensor: tuple[str, tuple[int, ...]] | None = None
        self._data = bytearray()
        self._size = 0

    def feed(self, serialised: bytes) -> Message | None:
        """Take the next frame; return the message once it is whole."""
        try:
            frame = self._frame_type.FromString(serialised)
        except DecodeError as error:
            raise ProtocolError("sent bytes that are no message") from error
        body = frame.WhichOneof("body")
        if body is None:
            raise ProtocolError("sent an empty or unknown message")
        if self._kind is None:
            if body == "chunk":
                raise ProtocolError("sent a chunk that belongs to no tensor")
            self._kind = self._open(getattr(frame, body))
        elif body == "chunk":
            self._append(frame.chunk)
        else:
            raise ProtocolError("sent a new message in the middle of a tensor")
        if len(self._data) < self._size:
            return None
        if self._tensor:
            name, shape = self._tensor
            self._values[name] = np.frombuffer(self._data, TENSOR_FIELDS[name][0]).reshape(shape)
        return self._kind(**self._values)

    def _open(self, body: Any) -> type[Message]:
        kind: type[Message] = getattr(messages, body.DESCRIPTOR.name)
        for field in dataclasses.fields(kind):
            described = body.DESCRIPTOR.fields_by_name[field.name]
            value = getattr(body, field.name)
            if field.name in TENSOR_FIELDS:
                if body.HasField(field.name) or field.default_factory is dataclasses.MISSING:
                    self._open_tensor(field.name, value)
            elif described.enum_type:
                if not value or value not in described.enum_type.values_by_number:
                    raise ProtocolError(f"sent an unknown {field.name}")
                name = described.enum_type.values_by_number[value].name
                self._values[field.name] = name.partition("_")[2].lower()
            elif described.is_repeated:
                if len(value) > limits.IDS_A_MESSAGE:
                    raise ProtocolError(f"sent more than {limits.IDS_A_MESSAGE:,} {field.name}")
                self._values[field.name] = tuple(value)
            else:
                self._values[field.name] = value
        return kind

    def _open_tensor(self, name: str, tensor: Tensor) -> None:
        dtype, dimensions = TENSOR_FIELDS[name]
        if tensor.type != _WIRE_TYPES[dtype] or len(tensor.shape) != dimensions:
            raise ProtocolError(f"sent a tensor that is not {dtype} in {dimensions} dimensions")
        self._tensor = (name, tuple(tensor.shape))
        self._size = math.prod(tensor.shape) * dtype.itemsize
        if self._size > self._max_bytes:
            raise ProtocolError(
                f"announced a tensor of {self._size:,} bytes, above the {self._max_bytes:,} allowed"
            )
        self._append(tensor.data)

    def _append(self, chunk: bytes) -> None:
        # Full chunks only, so that the number of frames is bounded like the number of bytes.
        due = min(limits.CHUNK_BYTES, self._size - len(self._data))
        if len(chunk) != due:
            raise ProtocolError(f"sent {len(chunk):,} bytes of a tensor where {due:,} were due")
        self._data += chunk
