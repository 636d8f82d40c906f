"""What must hold of the codec and of both ends of a stream, whatever the peer sends.

Each check draws its choices from `pick`: hypothesis in the tests, atheris in benchmarks/fuzz.py.
`pick.number(low, high)` includes both ends, and `pick.bytes(most)` gives up to `most` bytes.
"""

import asyncio
import contextlib
import dataclasses
import math
import shutil
from concurrent.futures import Future

import numpy as np
import torch

from securesplit.client.consent import Consent
from securesplit.client.hook import Hook
from securesplit.client.settings import PartySettings
from securesplit.client.vertical.party import VerticalParty
from securesplit.core import limits
from securesplit.core.config.sides import PartyConfig
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import PartyKey, Query
from securesplit.core.errors import Diverged, ProtocolError, SecureSplitError
from securesplit.proto import codec
from securesplit.proto import messages as m
from securesplit.proto.wire_pb2 import PartyFrame, ServerFrame
from securesplit.server.parties.id_index import find_ids
from securesplit.server.parties.pool import PartyPool
from securesplit.server.rpc.grpc_link import GrpcLink
from securesplit.server.stopping import StopRequest
from support.matching import tags_of

IDS = [f"c{number}" for number in range(6)]
WIDTH = 2
RUN_ID = "0123456789abcdef"
NAMES = ["00000000-0000000a", "00000005-0000000b", "00000010-0000000c", "../escape", ""]
ODD_VALUES = [0, 1, -1, 1e6, -1e6, 1.1e6, 3e38, 1e-45, math.inf, math.nan]
SAMPLES = {
    PartyFrame: [
        m.Hello("bank", "train", RUN_ID, tuple(NAMES)),
        m.IdList(2, ids=("a", "b")),
        m.IdList(1, tags=np.ones((1, 32), np.uint8)),
        m.Matched(np.ones((1, 32), np.uint8)),
        m.Embedding(1, np.ones((2, 2), np.float32)),
        m.Leave("why", True),
    ],
    ServerFrame: [
        m.Welcome(RUN_ID, False, True, 2, (3, 4), 0.01, 2, 60.0, 60.0),
        m.Embed(1, np.arange(3, dtype=np.uint32), True, 5, 1),
        m.Gradient(1, np.ones((2, 2), np.float32)),
        m.Checkpoint(NAMES[1], (NAMES[0],)),
        m.Goodbye("retry", "why"),
    ],
}


def choose(pick, options):
    return options[pick.number(0, len(options) - 1)]


def rarely(pick):
    return pick.number(0, 7) == 7


def same(one, other):
    """Equal, with tensors compared bit for bit."""

    def plain(value):
        return (value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)

    return type(one) is type(other) and all(
        plain(value) == plain(getattr(other, name)) for name, value in vars(one).items()
    )


def decode(frames, frame_type, max_bytes=limits.BLOCK_BYTES):
    decoder = codec.Decoder(frame_type, max_bytes)
    return next(filter(None, map(decoder.feed, frames)), None)


def check_codec(pick):
    """Any frames give a ProtocolError, or a message within bounds that survives a round trip."""
    frame_type = choose(pick, [PartyFrame, ServerFrame])
    max_bytes = choose(pick, [64, 0, 3 * limits.CHUNK_BYTES])
    if rarely(pick) and rarely(pick):
        rows = limits.CHUNK_BYTES // 4 + choose(pick, [1, 0, -1, limits.CHUNK_BYTES // 4])
        kind = m.Embedding if frame_type is PartyFrame else m.Gradient
        frames = list(codec.encode(kind(1, np.ones((rows, 1), np.float32))))
        frames = garbled(pick, frames) if rarely(pick) else frames
    elif pick.number(0, 1):
        frames = list(codec.encode(choose(pick, SAMPLES[frame_type])))
        for _ in range(pick.number(0, 3)):
            frames = garbled(pick, frames) or [b""]
    else:
        frames = [pick.bytes(200) for _ in range(pick.number(1, 3))]
    try:
        message = decode(frames, frame_type, max_bytes)
    except ProtocolError:
        return
    if message:
        tensors = [value for value in vars(message).values() if isinstance(value, np.ndarray)]
        assert sum(tensor.nbytes for tensor in tensors) <= max_bytes
        assert same(decode(codec.encode(message), frame_type), message)


def garbled(pick, frames):
    """The frames with one of them lost, repeated, replaced or changed in a few bytes."""
    index = pick.number(0, len(frames) - 1)
    frame = frames[index]
    at = pick.number(0, min(len(frame), 64))
    changed = frame[:at] + pick.bytes(4) + frame[at + pick.number(0, 4) :]
    instead = choose(pick, [[changed], [], [frame, frame], [pick.bytes(40)]])
    return [*frames[:index], *instead, *frames[index + 1 :]]


def block(pick, rows, width):
    if rarely(pick):
        rows, width = pick.number(0, 4), pick.number(0, 4)
    values = np.full((rows, width), 0.5, np.float32)
    if values.size and rarely(pick):
        values.flat[pick.number(0, values.size - 1)] = choose(pick, ODD_VALUES)
    return values


class _PartyOnTheWire:
    """Stands where gRPC's context does: a party that answers rightly, or nearly."""

    def __init__(self, pick, plain):
        self.pick, self.plain, self.key = pick, plain, PartyKey()
        self.unread, self.heard = [], []

    async def write(self, frame):
        request = decode([frame], ServerFrame)
        self.heard.append(request)
        if isinstance(request, m.Request):
            frames = list(codec.encode(self._answer(request)))
            self.unread += garbled(self.pick, frames) if rarely(self.pick) else frames

    async def read(self):
        return self.unread.pop(0) if self.unread else None

    def _answer(self, request):
        pick = self.pick
        if rarely(pick):
            leave = m.Leave(pick.bytes(8).decode(errors="replace"), rarely(pick))
            return choose(pick, [m.Ready(), leave, m.Hello("bank", "train"), m.IdList(1)])
        match request:
            case m.ListIds():
                ids = IDS[: pick.number(0, 6)] + IDS[:1] if rarely(pick) else IDS
                total = pick.number(0, 2**32 - 1) if rarely(pick) else len(ids)
                if self.plain != rarely(pick):
                    return m.IdList(total, ids=tuple(ids))
                return m.IdList(total, tags=tags_of(self.key, ids))
            case m.Match(points):
                return m.Matched(self.key.answer(points)[rarely(pick) :])
            case m.Embed(ticket, rows):
                return m.Embedding(ticket - rarely(pick), block(pick, len(rows), WIDTH))
        return m.Ready()


class _LinkWithoutThread(GrpcLink):
    def ask(self, messages, seconds, size):
        answer = Future()
        try:
            answer.set_result(self._loop.run_until_complete(self._ask(messages, seconds, size)))
        except ProtocolError as error:
            answer.set_exception(error)
        return answer

    def close(self, goodbye):
        self.end(goodbye)


def check_server(pick):
    """The server takes only whole, timely, finite blocks; all else names and drops the party."""

    async def connect():
        return _LinkWithoutThread(m.Hello("bank", "train"), wire)

    def on_fault(party, what):
        assert party == "bank" and what.isprintable()
        faults.append(what)
        return m.Goodbye("retry")

    plain, faults = not rarely(pick), []
    wire = _PartyOnTheWire(pick, plain)
    pool = PartyPool(("bank",), WIDTH, 60, on_fault, StopRequest())
    with contextlib.closing(asyncio.new_event_loop()) as loop, contextlib.suppress(Diverged):
        pool.add(loop.run_until_complete(connect()))
        indexes = find_ids(pool, ["bank"], IDS[:3], None if plain else MatchCache())
        found = {party: index.positions for party, index in indexes.items()}
        assert ("bank" in found) == (not faults)
        for _ in range(pick.number(1, 4)):
            heard = len(wire.heard)
            was_out = bool(faults)
            if rarely(pick):
                assert pool.ask_ready({"bank": m.Ping()}) == (set() if faults else {"bank"})
            else:
                blocks, present = pool.embed(np.arange(3)[:, None], training=True)
                assert blocks.shape == (3, 1, WIDTH) and blocks.abs().max() <= limits.MAGNITUDE
                assert present.all() if not faults else not (present.any() or blocks.any())
                pool.return_gradients(torch.ones_like(blocks), present)
            assert not was_out or len(wire.heard) == heard
    assert len(faults) + len(pool.links) == 1
    tickets = [message.ticket for message in wire.heard if isinstance(message, m.Gradient)]
    assert len(tickets) == len(set(tickets))


class _Counting(Hook):
    owed = 0

    def train(self, rows, step, epoch):
        self.owed = 1
        return super().train(rows, step, epoch)

    def observe(self, rows, gradient):
        self.owed -= 1
        assert self.owed == 0, "a gradient was applied twice"
        assert gradient.shape[0] == len(rows) and gradient.abs().max() <= limits.MAGNITUDE


class Client:
    """One party, whose table is read once and whose folder is emptied for each conversation."""

    def __init__(self, folder):
        self.root, self.folder = folder, folder / "bank"
        data = folder / "bank.csv"
        data.write_text("id,x,kind\n" + "".join(f"{i},{n}.5,k{n % 2}\n" for n, i in enumerate(IDS)))
        consent = Consent(allow_plain_ids=True, max_width=64)
        settings = PartySettings(
            "bank",
            PartyConfig(path=data, id="id", reasons=False),
            self.folder,
            seed=0,
            device="cpu",
            consent=consent,
            record=False,
        )
        self.fresh = vars(VerticalParty(settings, _Counting())).copy()
        self.points = Query(IDS[:2]).points

    def check(self, pick):
        """A client answers each request once and properly, or ends with an expected error."""
        shutil.rmtree(self.folder, ignore_errors=True)
        party = object.__new__(VerticalParty)
        vars(party).update(self.fresh)
        party.hello()
        self.asked = m.Embed(0, np.arange(1))
        script = [self._welcome, self._roster] * (not rarely(pick))
        script += [self._anything] * pick.number(0, 10)
        with contextlib.suppress(SecureSplitError):
            for make in script:
                frames = list(codec.encode(make(pick)))
                # A garbled Welcome could ask for the largest model allowed, which is only slow.
                if make != self._welcome and rarely(pick) and rarely(pick):
                    frames = garbled(pick, frames)
                if message := decode(frames, ServerFrame):
                    self._check_reply(message, party.handle(message))
                if make == self._anything and rarely(pick) and rarely(pick):
                    party.hello()
                    party.handle(self._welcome(pick))
        assert {path.name for path in self.root.iterdir()} <= {"bank", "bank.csv"}
        assert len(list(self.folder.glob("checkpoints/*"))) <= limits.KEPT_CHECKPOINTS + 1

    def _check_reply(self, message, reply):
        assert (reply is not None) == isinstance(message, m.Request)
        if isinstance(message, m.Embed):
            assert reply.ticket == message.ticket and len(reply.block) == len(message.rows)
            assert m.is_tame(reply.block)
        if reply:
            assert same(decode(codec.encode(reply), PartyFrame), reply)

    def _welcome(self, pick):
        welcome = m.Welcome(RUN_ID, False, not rarely(pick), WIDTH, (3,), 0.01, 2, 60, 60)
        if not rarely(pick):
            return welcome
        name, values = choose(pick, list(_ODD_WELCOMES.items()))
        return dataclasses.replace(welcome, **{name: choose(pick, values)})

    def _rows(self, pick):
        if rarely(pick):
            return np.array([pick.number(0, 7) for _ in range(pick.number(0, 4))], np.uint32)
        return np.arange(4, dtype=np.uint32)

    def _roster(self, pick):
        return m.Roster(self._rows(pick))

    def _anything(self, pick):
        asked = self.asked
        match pick.number(0, 7):
            case 0 | 1:
                self.asked = m.Embed(asked.ticket + 1, self._rows(pick), not rarely(pick))
                return self.asked
            case 2 | 3:
                return m.Gradient(asked.ticket + rarely(pick), block(pick, len(asked.rows), WIDTH))
            case 4:
                return m.Checkpoint(choose(pick, NAMES), tuple(NAMES[: pick.number(0, 5)]))
            case 5:
                return m.Restore(choose(pick, NAMES))
            case 6:
                return choose(pick, [m.KeepBest(), m.UseBest(), m.Finish(), m.Ping()])
        points = self.points[: pick.number(0, 2), : 32 - rarely(pick)]
        offset = choose(pick, [0, 3, 2**32 - 1])
        others = [m.ListIds(offset), m.Match(points), self._roster(pick), self._welcome(pick)]
        return choose(pick, others)


_ODD_WELCOMES = {
    "learning_rate": [1e3, 1e30, 1e38, 1e300, 5e-324, 0, -1, math.inf, math.nan],
    "embedding": [0, 1, 65, 2**32 - 1],
    "hidden": [(), (0,), (1,) * 17, (2**32 - 1,)],
    "run_id": ["", "f" * 16, "../" * 5],
    "serving": [True],
    "protocol": [0, 2],
    "epochs": [0],
    "silence_seconds": [0, math.inf, math.nan],
}
