"""Asks all connected parties at once, and drops those that fail to answer properly."""

import concurrent.futures
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from securesplit.core import limits
from securesplit.core.errors import Diverged, ProtocolError, RunError
from securesplit.proto import messages as m
from securesplit.proto.packing import PACKED, pack
from securesplit.server.parties.latency import Latency
from securesplit.server.parties.link import Link
from securesplit.server.stopping import StopRequest

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.2
AFTER_A_STALL = m.Goodbye("retry", "the server was paused")


class PartyLost(Exception):
    """A party has dropped out, and the work at hand cannot go on without it."""


class PartyPool:
    def __init__(
        self,
        parties: tuple[str, ...],
        width: int,
        seconds: float,
        on_fault: Callable[[str, str], m.Goodbye],
        stop: StopRequest,
    ) -> None:
        """`on_fault` is told the party and what it did, and chooses its goodbye."""
        self.parties = parties
        self.links: dict[str, Link] = {}
        self.needs_all = False
        """Whether a fault raises PartyLost, rather than leaving a gap in the answers."""
        self.interrupted: set[str] = set()
        """Those that are away only because the server itself stood still."""
        self.width = width
        self._seconds = seconds
        self._on_fault = on_fault
        self._stop = stop
        self._notices: dict[str, list[m.Notice]] = {}
        self.ticket = 0
        self.latency = Latency(parties)
        self._packed: dict[str, int] = {}
        """Those that answered the last `embed` in fewer bits, and in how many."""

    def add(self, link: Link) -> None:
        self.links[link.hello.party] = link
        self._notices[link.hello.party] = []
        self.interrupted.discard(link.hello.party)

    def dismiss(self, party: str, goodbye: m.Goodbye) -> None:
        if link := self.links.pop(party, None):
            link.close(goodbye)

    def dismiss_all(self, goodbye: m.Goodbye) -> None:
        for party in list(self.links):
            self.dismiss(party, goodbye)

    def tell(self, party: str, notice: m.Notice) -> None:
        """The notice travels with the party's next request."""
        if party in self.links:
            self._notices[party].append(notice)

    def tell_all(self, notice: m.Notice) -> None:
        for party in self.links:
            self.tell(party, notice)

    def next_ticket(self) -> int:
        self.ticket += 1
        return self.ticket

    def forget_notices(self) -> None:
        self._notices = {party: [] for party in self.links}

    def ask(
        self,
        requests: Mapping[str, m.Request],
        accept: Callable[[str, m.Message], T],
        size: int = 0,
        patience: float = 1,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> dict[str, T]:
        """What `accept` makes of each answer; it raises ProtocolError for a bad one. The deadline
        is `patience` times the usual one. `meanwhile` runs once the requests are on their way."""
        pending, seconds = {}, min(self._seconds * max(patience, 1), limits.SECONDS)
        for party, request in requests.items():
            if party in self.links:
                notices, self._notices[party] = self._notices[party], []
                stopwatch = self.latency.stopwatch(party)
                pending[party] = self.links[party].ask([*notices, request], seconds, size)
                if isinstance(request, m.Embed) and request.training:
                    pending[party].add_done_callback(stopwatch)
        meanwhile()
        self._await(list(pending.values()), seconds)
        answers: dict[str, T] = {}
        diverged = []
        for party, future in pending.items():
            try:
                reply = future.result(0)
                if isinstance(reply, m.Leave):
                    diverged += [m.quotable(reply.reason)] if reply.diverged else []
                    raise ProtocolError(f"left: {m.quotable(reply.reason).rstrip('.')}")
                answers[party] = accept(party, reply)
            except ProtocolError as fault:
                self._drop(party, str(fault))
        # One party's word must not be able to end training, but everyone's can.
        if diverged and len(diverged) == len(pending) and not self.links:
            raise Diverged(f"Every party's model has overflowed. {diverged[0]}")
        if self.needs_all and len(answers) < len(pending):
            raise PartyLost
        return answers

    def _drop(self, party: str, fault: str) -> None:
        if self.links[party].interrupted:
            log.warning("This server was paused, and lost %s through no fault of theirs.", party)
            self.interrupted.add(party)
            self.dismiss(party, AFTER_A_STALL)
        else:
            self.dismiss(party, self._on_fault(party, fault))

    def _await(self, futures: list[concurrent.futures.Future[m.Message]], seconds: float) -> None:
        # A link keeps its own deadline; this one is for a transport that has itself failed.
        # It counts polls, so that the time for which this process was frozen does not count.
        for _ in range(int((seconds + 30) / _POLL_SECONDS)):
            if not concurrent.futures.wait(futures, timeout=_POLL_SECONDS).not_done:
                return
            self._stop.check(grace=True)
        raise RunError("The server's network thread has stalled. Restart with --resume.")

    def ask_ready(self, requests: Mapping[str, m.Request], patience: float = 1) -> set[str]:
        """The parties that confirmed."""
        return set(self.ask(requests, lambda _, reply: m.expect(reply, m.Ready), 0, patience))

    def embed(
        self,
        positions: NDArray[Any],
        training: bool = False,
        step: int = 0,
        epoch: int = 0,
        bits: int = 0,
        patience: float = 1,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> tuple[Tensor, Tensor]:
        """Blocks and their presence, for rows x parties catalog positions (-1: not held)."""
        ticket, held, self._packed = self.next_ticket(), positions >= 0, {}
        bits = bits if bits in PACKED else 0
        which = [_true_rows(column) for column in held.T]
        requests = {
            party: m.Embed(ticket, rows, training, step, epoch, bits)
            for index, party in enumerate(self.parties)
            if len(rows := positions[which[index], index])
        }

        def accept(party: str, reply: m.Message) -> m.Array:
            due = (ticket, len(requests[party].rows), self.width)
            # A client that does not know of packing answers in full, and is answered so.
            if bits and isinstance(reply, m.PackedEmbedding):
                self._packed[party] = bits
                return m.checked_packed(reply, *due, bits)
            return m.checked_block(m.expect(reply, m.Embedding), *due)

        # The narrowest blocks are larger packed than in full.
        size = len(positions) * max(4 * self.width, 4 + self.width * bits // 8)
        answers = self.ask(requests, accept, size, patience, meanwhile)
        whole = len(answers) == len(self.parties) and held.all()
        blocks = (np.empty if whole else np.zeros)((*positions.shape, self.width), np.float32)
        for index, party in enumerate(self.parties):
            if party in answers:
                blocks[which[index], index] = answers[party]
            else:
                held[:, index] = False
        return torch.from_numpy(blocks), torch.from_numpy(held)

    def return_gradients(self, gradients: Tensor, present: Tensor) -> None:
        """Queue the gradients for the last `embed`, each party's for the rows it sent."""
        values, sent = gradients.cpu().numpy(), present.cpu().numpy()
        for index, party in enumerate(self.parties):
            if len(block := np.ascontiguousarray(values[_true_rows(sent[:, index]), index])):
                if bits := self._packed.get(party):
                    self.tell(party, m.PackedGradient(self.ticket, pack(block, bits)))
                else:
                    self.tell(party, m.Gradient(self.ticket, block))


def _true_rows(mask: NDArray[np.bool_]) -> NDArray[np.bool_] | slice:
    """A slice where it can be, which copies several times faster than a mask."""
    return slice(None) if mask.all() else mask
