"""The messages of wire.proto as plain records, which is all that training and clients see."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.errors import ProtocolError
from securesplit.core.text import printable
from securesplit.proto import packing

PROTOCOL = 1
RUN_ID = re.compile(r"[0-9a-f]{16}")
POINT_BYTES = 32

Array = NDArray[Any]
Purpose = Literal["train", "serve", "preview"]
Outcome = Literal["done", "retry", "refused", "failed", "excluded"]


@dataclass(frozen=True)
class Hello:
    party: str
    purpose: Purpose
    run_id: str = ""
    checkpoints: tuple[str, ...] = ()
    protocol: int = PROTOCOL
    mode: str = ""
    supports: tuple[str, ...] = ()
    id_rules: tuple[str, ...] = ()


@dataclass(frozen=True)
class Welcome:
    run_id: str
    serving: bool
    plain_ids: bool
    embedding: int
    hidden: tuple[int, ...]
    learning_rate: float
    epochs: int
    step_seconds: float
    silence_seconds: float
    protocol: int = PROTOCOL
    architecture: str = ""
    mode: str = ""
    top: tuple[int, ...] = ()
    aggregator: str = ""
    requires: tuple[str, ...] = ()
    label_epsilon: float = 0
    job_format: int = 0
    id_rules: tuple[str, ...] = ()
    time_unit: str = ""


@dataclass(frozen=True)
class ListIds:
    offset: int


@dataclass(frozen=True)
class IdList:
    total: int
    ids: tuple[str, ...] = ()
    tags: Array = field(default_factory=lambda: np.empty((0, POINT_BYTES), np.uint8))


@dataclass(frozen=True)
class Match:
    points: Array


@dataclass(frozen=True)
class Matched:
    points: Array


@dataclass(frozen=True)
class DescribeIds:
    pass


@dataclass(frozen=True)
class IdShapes:
    shapes: tuple[str, ...]
    percents: tuple[int, ...]


@dataclass(frozen=True)
class Prove:
    proofs: Array


@dataclass(frozen=True)
class Cutoffs:
    times: Array


@dataclass(frozen=True)
class Eventless:
    rows: Array


@dataclass(frozen=True)
class Roster:
    rows: Array


@dataclass(frozen=True)
class Embed:
    ticket: int
    rows: Array
    training: bool = False
    step: int = 0
    epoch: int = 0
    bits: int = 0


@dataclass(frozen=True)
class Embedding:
    ticket: int
    block: Array
    labels: tuple[int, ...] = ()


@dataclass(frozen=True)
class Gradient:
    ticket: int
    block: Array


@dataclass(frozen=True)
class PackedEmbedding:
    ticket: int
    packed: Array


@dataclass(frozen=True)
class PackedGradient:
    ticket: int
    packed: Array


@dataclass(frozen=True)
class Fit:
    block: Array
    classes: int
    stray: float


@dataclass(frozen=True)
class Explain:
    ticket: int


@dataclass(frozen=True)
class Reasons:
    codes: Array
    names: tuple[str, ...]


@dataclass(frozen=True)
class ListRecords:
    offset: int


@dataclass(frozen=True)
class Records:
    total: int
    records: Array
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Lookup:
    ticket: int
    ids: tuple[str, ...]


@dataclass(frozen=True)
class Found:
    ticket: int
    block: Array
    held: tuple[int, ...] = ()
    unavailable: bool = False


@dataclass(frozen=True)
class KeepBest:
    pass


@dataclass(frozen=True)
class UseBest:
    pass


@dataclass(frozen=True)
class Checkpoint:
    name: str
    keep: tuple[str, ...]


@dataclass(frozen=True)
class Restore:
    name: str


@dataclass(frozen=True)
class Finish:
    pass


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Ready:
    pass


@dataclass(frozen=True)
class Leave:
    reason: str
    diverged: bool = False


@dataclass(frozen=True)
class Goodbye:
    outcome: Outcome
    reason: str = ""


@dataclass(frozen=True)
class Describe:
    test_fraction: float
    validation_fraction: float


@dataclass(frozen=True)
class Description:
    sealed: Array
    classes: tuple[str, ...]
    counts: tuple[int, ...]


@dataclass(frozen=True)
class Deliver:
    sealed: Array


@dataclass(frozen=True)
class Agree:
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Sealed:
    sealed: Array
    senders: tuple[str, ...] = ()


@dataclass(frozen=True)
class Begin:
    sealed: Array
    classes: tuple[str, ...]


@dataclass(frozen=True)
class Load:
    sealed: Array


@dataclass(frozen=True)
class Loaded:
    readable: bool


@dataclass(frozen=True)
class Output:
    ticket: int
    block: Array
    left_out: tuple[int, ...] = ()


@dataclass(frozen=True)
class Slope:
    ticket: int
    block: Array
    loss: float


@dataclass(frozen=True)
class Tally:
    correct: int
    loss: float
    auc: float


@dataclass(frozen=True)
class Collect:
    step: int


@dataclass(frozen=True)
class Complete:
    block: Array


Notice = Welcome | Gradient | PackedGradient | KeepBest | UseBest | Goodbye | Deliver | Prove
_RoundRequest = Describe | Agree | Begin | Load | Output | Collect | Complete
_RowRequest = Cutoffs | Roster | Embed | Fit | Explain | ListRecords | Lookup
_IdRequest = ListIds | Match | DescribeIds
Request = _IdRequest | _RowRequest | Checkpoint | Restore | Finish | Ping | _RoundRequest
FromServer = Notice | Request
_RoundAnswer = Description | Sealed | Loaded | Slope | Tally
_RowAnswer = Eventless | Embedding | PackedEmbedding | Reasons | Records | Found
FromParty = Hello | Ready | IdList | Matched | IdShapes | _RowAnswer | Leave | _RoundAnswer
Message = FromServer | FromParty

# Each tensor field's name says what it holds: its type and its number of dimensions.
TENSOR_FIELDS: dict[str, tuple[np.dtype[Any], int]] = {
    "block": (np.dtype("<f4"), 2),
    "rows": (np.dtype("<u4"), 1),
    "times": (np.dtype("<u4"), 2),
    "codes": (np.dtype("<u4"), 2),
    "packed": (np.dtype("u1"), 2),
    "points": (np.dtype("u1"), 2),
    "tags": (np.dtype("u1"), 2),
    "proofs": (np.dtype("u1"), 2),
    "records": (np.dtype("u1"), 2),
    "sealed": (np.dtype("u1"), 1),
}

M = TypeVar("M")


def expect(message: Message, kind: type[M]) -> M:
    if not isinstance(message, kind):
        raise ProtocolError(f"sent {type(message).__name__} where {kind.__name__} was due")
    return message


def is_tame(block: Array) -> bool:
    """Whether every value is finite and small enough to compute with. NaN fails both tests."""
    return bool(
        block.max(initial=0) <= limits.MAGNITUDE and block.min(initial=0) >= -limits.MAGNITUDE
    )


def tamed(tensor: Any) -> Array:
    """For a tensor that a peer's weights may have blown up, which is not the sender's fault."""
    block: Array = np.nan_to_num(tensor.detach().cpu().numpy())
    return block.clip(-limits.MAGNITUDE, limits.MAGNITUDE)


def record_type(width: int) -> np.dtype[Any]:
    """What a sealed record holds. It is as long without reasons as with them."""
    return np.dtype(
        [("scores", "<f4", (width,)), ("codes", "<u2", (width * limits.NAMED_COLUMNS,))]
    )


def wire_mode(mode: str) -> str:
    return "" if mode == "vertical" else mode


def checked_block(
    message: Embedding | Found | Gradient | Output | Slope, ticket: int, rows: int, width: int
) -> Array:
    """The message's block, if it is the one that was due and fit for arithmetic."""
    if message.ticket != ticket:
        raise ProtocolError(f"sent ticket {message.ticket} where {ticket} was due")
    if message.block.shape != (rows, width):
        raise ProtocolError(f"sent shape {message.block.shape} where {(rows, width)} was due")
    if not is_tame(message.block):
        raise ProtocolError(f"sent values that are not finite or exceed {limits.MAGNITUDE:g}")
    return message.block


def checked_packed(
    message: PackedEmbedding | PackedGradient, ticket: int, rows: int, width: int, bits: int
) -> Array:
    """As `checked_block`, for a block that was due in so many bits."""
    if message.packed.shape != (due := (rows, packing.row_type(width, bits).itemsize)):
        raise ProtocolError(f"sent shape {message.packed.shape} where {due} was due")
    block = packing.unpack(message.packed, width, bits)
    return checked_block(Gradient(message.ticket, block), ticket, rows, width)


def quotable(text: str, length: int = 500) -> str:
    """A peer's text, cut short and without control characters, fit for a log or a terminal."""
    return printable(text[:length])
