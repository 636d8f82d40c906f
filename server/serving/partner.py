"""One partner of a served model: its stream, its catalog, and the requests that calls share."""

import asyncio
import itertools
import logging
import threading
import time
import weakref
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.crypto.cache import MatchCache
from securesplit.core.crypto.matching import Query, Rows, derive
from securesplit.core.errors import ProtocolError
from securesplit.proto import messages as m
from securesplit.proto.capabilities import BLIND, LOOKUP, REASONS, SCORES
from securesplit.server import metrics
from securesplit.server.monitoring.feeds import FeedMonitor
from securesplit.server.parties.admission import REPLACED
from securesplit.server.parties.id_index import IdIndex
from securesplit.server.parties.link import Link
from securesplit.server.parties.lookups import found_blocks, lookup_for
from securesplit.server.parties.pool import AFTER_A_STALL
from securesplit.server.parties.reasons import checked_names
from securesplit.server.parties.sealed_rows import Blocks, SealedRows
from securesplit.server.serving.hold_ups import HoldUps
from securesplit.server.serving.merging import Merger

log = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

# Requests for small calls that may be in flight beside the one for bulk calls. A party answers in
# turn, so with more of them a slow one would only build up a queue.
_IN_FLIGHT = 2
# Blinding more ids than this would hold up the event loop.
_IDS_ON_THE_LOOP = 8


class Question:
    """Some ids, which are blinded once for all partners."""

    def __init__(self, ids: Sequence[str], secret: bytes | None = None) -> None:
        # An id that is blinded twice in one query would show as two equal points.
        places = {id_: place for place, id_ in enumerate(dict.fromkeys(ids))}
        self.distinct, self.places = list(places), [places[id_] for id_ in ids]
        self._secret = secret
        self._query: Query | None = None
        self._lock = threading.Lock()

    def query(self) -> Query:
        with self._lock:
            self._query = self._query or Query(self.distinct, MatchCache(secret=self._secret))
            return self._query


@dataclass(eq=False)
class _Stream:
    link: Link
    index: IdIndex
    sealed: SealedRows | None
    """Under blind serving."""
    tickets: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    requests: int = 0
    """Those under way, which a stream that has been taken over is kept for."""
    dropped: bool = False

    @property
    def live(self) -> bool:
        """Whether its party looks rows up as they are asked for, and so has no catalog."""
        return LOOKUP in self.link.hello.supports


class Partner:
    """Shared by the refits of one run. For use on the network's event loop only."""

    def __init__(self, name: str, welcome: m.Welcome) -> None:
        self.name, self._run_id = name, welcome.run_id
        self.monitors: weakref.WeakSet[FeedMonitor] = weakref.WeakSet()
        """Those that watch its feed, which a new catalog may have mended."""
        self._width, self._scores = welcome.embedding, SCORES in welcome.requires
        self._plain, self._seconds = welcome.plain_ids, welcome.step_seconds
        self._blind = BLIND in welcome.requires
        self._stream: _Stream | None = None
        self._arriving: Link | None = None
        self._small = Merger(self._request, limits.MERGED_CALLS, _IN_FLIGHT, lingers=True)
        self._bulk = Merger(self._request, 1)
        self._hold_ups = HoldUps(self._seconds)
        self._owed: str | None = None
        """If it let a request for blocks time out, an id of that request."""

    @property
    def connected(self) -> bool:
        stream = self._stream
        return stream is not None and not stream.link.closed

    def dismissal(self) -> m.Goodbye | None:
        if left := self._hold_ups.kept_out(self.name):
            reason = f"this client keeps holding up calls; it is out for {left:.0f} s"
            return m.Goodbye("retry", reason)
        return None

    async def ask(self, question: Question, bulk: bool) -> Blocks | None:
        """None if the partner is away, or has failed to answer properly."""
        return await (self._bulk if bulk else self._small).submit(question)

    async def admit(self, link: Link) -> None:
        """Take in a catalog, while calls are answered from the last one."""
        if self._arriving:
            self._arriving.close(REPLACED)
        index = IdIndex(self._plain)
        sealed = SealedRows(self.name, self._width, index) if self._blind else None
        self._arriving, stream = link, _Stream(link, index, sealed)
        try:
            while not stream.live and len(index) != index.total:
                await self._take_piece(stream)
            await self._prove_quick(stream)
        except ProtocolError as fault:
            if self._arriving is link:
                self._drop(stream, str(fault))
            return
        finally:
            if self._arriving is link:
                self._arriving = None
        # It may have opened this stream while it was holding up a call on another.
        if dismissal := self.dismissal():
            link.close(dismissal)
        if dismissal or link.closed:
            return
        older, self._stream = self._stream, stream
        if older:
            self._release(older)
        for monitor in list(self.monitors):
            await asyncio.to_thread(monitor.renewed, self.name)
        rows = "live look-ups" if stream.live else f"{len(stream.index):,} ids"
        log.info("%s is serving, with %s. That is for run %s.", self.name, rows, self._run_id)

    async def _take_piece(self, stream: _Stream) -> None:
        offset = len(stream.index)
        if sealed := stream.sealed:
            patience = limits.RECORD_PATIENCE * self._width
            piece = await self._send(stream, m.ListRecords(offset), sealed.piece_bytes, patience)
            await asyncio.to_thread(sealed.add, m.expect(piece, m.Records))
        else:
            piece = await self._send(stream, m.ListIds(offset), limits.MESSAGE_BYTES)
            await asyncio.to_thread(stream.index.add, m.expect(piece, m.IdList))

    async def _prove_quick(self, stream: _Stream) -> None:
        """It shows that it is quick again where no caller has to wait for it. The id is struck off
        if it answers anything at all, or one bad row could keep it out for good."""
        if (owed := self._owed) is None:
            return
        began = time.monotonic()
        try:
            await self._blocks(stream, [Question([owed])])
        except ProtocolError:
            if time.monotonic() - began < self._seconds:
                self._owed = None
            raise
        self._owed = None

    async def ping(self) -> None:
        async def ping(stream: _Stream) -> None:
            m.expect(await self._send(stream, m.Ping(), 0), m.Ready)

        if self._stream and not self._stream.requests:
            await self._use(ping)

    def close(self, goodbye: m.Goodbye) -> None:
        if self._arriving:
            self._arriving.close(goodbye)
        if self._stream:
            self._stream.dropped = True
            self._stream.link.close(goodbye)
        self._arriving = self._stream = None

    async def _use(self, work: Callable[[_Stream], Awaitable[T]]) -> T | None:
        if (stream := self._stream) is None:
            return None
        began = time.monotonic()
        stream.requests += 1
        try:
            return await work(stream)
        except ProtocolError as fault:
            self._drop(stream, str(fault), time.monotonic() - began)
            return None
        finally:
            stream.requests -= 1
            self._release(stream)

    def _release(self, stream: _Stream) -> None:
        if stream is not self._stream and not (stream.requests or stream.dropped):
            stream.link.close(m.Goodbye("done", "A newer stream has taken over."))

    def _drop(self, stream: _Stream, fault: str, wasted: float = 0) -> None:
        if stream.dropped:
            return
        stream.dropped = True
        if stream is self._stream:
            self._stream = None
        if stream.link.interrupted:
            log.warning(
                "This server was paused, and lost %s through no fault of theirs.", self.name
            )
            stream.link.close(AFTER_A_STALL)
            return
        self._hold_ups.add(self.name, wasted)
        outlook = "Its other stream answers" if self.connected else "Its rows are partial"
        log.warning(
            "%s %s. %s until it is back. That is for run %s.",
            *(self.name, fault, outlook, self._run_id),
        )
        metrics.FAULTS.labels(self.name).inc()
        stream.link.close(m.Goodbye("retry", f"this client {fault}"))

    async def _request(self, questions: list[Question]) -> Sequence[Blocks | None]:
        found = await self._use(lambda stream: self._blocks(stream, questions))
        return [None] * len(questions) if found is None else found

    async def _blocks(self, stream: _Stream, questions: list[Question]) -> list[Blocks] | None:
        if stream.live:
            calls = [[one.distinct[place] for place in one.places] for one in questions]
            request = lookup_for(next(stream.tickets), calls)
            replies = await self._send_explained(stream, request, len(request.ids))
            return found_blocks(request, calls, self._width, replies)
        if stream.sealed:
            return await self._match(stream, questions, stream.sealed.open)
        places = await self._locate(stream, questions)
        positions = np.concatenate(places)
        values, names = np.empty((0, self._width), np.float32), None
        if (held := positions >= 0).any():
            ids = [one.distinct[place] for one in questions for place in one.places]
            values, names = await self._embed(stream, positions[held], ids[held.argmax()])
        found, end = [], 0
        for one in places:
            rows = slice(end, end := end + int((one >= 0).sum()))
            found.append(Blocks(one >= 0, values[rows], None if names is None else names[rows]))
        return found

    async def _locate(self, stream: _Stream, questions: list[Question]) -> list[NDArray[np.int64]]:
        """For each question, each id's place in the catalog, or -1."""
        if (plain := stream.index.ids) is not None:
            found = [np.array([plain.get(id_, -1) for id_ in q.distinct], int) for q in questions]
            return [some[one.places] for one, some in zip(questions, found, strict=True)]
        tags = stream.index.tags
        return await self._match(stream, questions, lambda some: tags.find(derive("tag", some)))

    async def _match(
        self, stream: _Stream, questions: list[Question], read: Callable[[Rows], T]
    ) -> list[T]:
        """For each question, what `read` makes of the party's output for each of its ids."""
        ends = list(itertools.accumulate(len(one.distinct) for one in questions))

        async def computed(work: Callable[[], R]) -> R:
            large = ends[-1] > _IDS_ON_THE_LOOP * len(questions)
            return await asyncio.to_thread(work) if large else work()

        points = await computed(lambda: np.concatenate([one.query().points for one in questions]))
        reply = await self._send(stream, m.Match(points), points.nbytes)
        if len(keyed := m.expect(reply, m.Matched).points) != len(points):
            raise ProtocolError(f"sent {len(keyed)} points where {len(points)} were due")
        return await computed(
            lambda: [
                read(one.query().outputs(some)[one.places])
                for one, some in zip(questions, np.split(keyed, ends[:-1]), strict=True)
            ]
        )

    async def _embed(
        self, stream: _Stream, positions: NDArray[np.int64], some_id: str
    ) -> tuple[m.Array, NDArray[Any] | None]:
        ticket, began = next(stream.tickets), time.monotonic()
        request, shape = m.Embed(ticket, positions), (len(positions), self._width)
        try:
            embedding, *reasons = await self._send_explained(stream, request, len(positions))
        except ProtocolError:
            if time.monotonic() - began >= self._seconds and not stream.link.interrupted:
                self._owed = some_id
            raise
        block = m.checked_block(m.expect(embedding, m.Embedding), ticket, *shape)
        return block, checked_names(reasons[0], *shape) if reasons else None

    async def _send_explained(
        self, stream: _Stream, request: m.Embed | m.Lookup, rows: int
    ) -> list[m.Message]:
        """The reply, and the party's reasons if it gives any."""
        sent = [self._send(stream, request, size := 4 * rows * self._width)]
        # A party explains only its last scores, so nothing may come between the two requests.
        if self._scores and REASONS in stream.link.hello.supports:
            sent.append(self._send(stream, m.Explain(request.ticket), size * limits.NAMED_COLUMNS))
        return await asyncio.gather(*sent)

    async def _send(
        self, stream: _Stream, request: m.Request, size: int, patience: int = 1
    ) -> m.Message:
        seconds = self._seconds * patience
        reply = await asyncio.wrap_future(stream.link.ask([request], seconds, size))
        if isinstance(reply, m.Leave):
            raise ProtocolError(f"left: {m.quotable(reply.reason).rstrip('.')}")
        return reply
