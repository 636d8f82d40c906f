"""Keeps a party connected until the server says goodbye, dialling again with backoff."""

import asyncio
import contextlib
import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from securesplit.client.consent import ConsentError, check_welcome
from securesplit.client.participant import Participant
from securesplit.client.stream import Stream, StreamCut
from securesplit.core.errors import Diverged, InputError, ProtocolError, RunError, SecureSplitError
from securesplit.proto import messages as m
from securesplit.proto.capabilities import SUPPORTED
from securesplit.proto.dialing import Endpoint

log = logging.getLogger(__name__)

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
_LEAVE_SECONDS = 2.0


class Unreachable(RunError):
    """No server answered before the deadline."""


class Session:
    def __init__(self, endpoint: Endpoint, connect_seconds: float) -> None:
        self.endpoint = endpoint
        self.open_stream: Callable[[Endpoint], contextlib.AbstractAsyncContextManager[Stream]] = (
            Stream.open
        )
        self._connect_seconds = connect_seconds
        self._away_since: float | None = None
        self.welcomed = self.talking = False
        """Whether a server has ever taken one of its streams, and whether it has this one."""
        self._pause = _FIRST_PAUSE
        self._retired = False

    def to(self, endpoint: Endpoint) -> "Session":
        """A new session with the same settings."""
        session = Session(endpoint, self._connect_seconds)
        session.open_stream = self.open_stream
        return session

    def successor(self) -> "Session":
        """A session to take over. This one keeps its stream, but will not dial again."""
        self._retired = True
        return self.to(self.endpoint)

    async def preview(self, name: str) -> m.Welcome:
        """The job's settings; the server gets nothing but the party's name."""
        while True:
            try:
                async with self.open_stream(self.endpoint) as stream:
                    await stream.send(hello := m.Hello(name, "preview", supports=SUPPORTED))
                    welcome = m.expect(_unless_goodbye(await stream.receive()), m.Welcome)
                check_welcome(hello, welcome)
                return welcome
            except StreamCut as cut:
                await self._wait_to_redial(cut)

    async def take_part(self, party: Participant) -> None:
        """Return when the server says that all is done; raise for any other end."""
        while not self._retired:
            try:
                async with self.open_stream(self.endpoint) as stream:
                    goodbye = await self._converse(stream, party)
                if goodbye.outcome == "done":
                    return
                if goodbye.outcome == "excluded":
                    party.excluded()
                _unless_goodbye(goodbye)
            except StreamCut as cut:
                if not self._retired:
                    await self._wait_to_redial(cut)

    async def _converse(self, stream: Stream, party: Participant) -> m.Goodbye:
        try:
            await stream.send(party.hello())
            while not isinstance(message := await stream.receive(), m.Goodbye):
                if isinstance(message, m.ListIds | m.ListRecords | m.Lookup):
                    # These are slow, and a serving client has other streams to answer.
                    reply = await asyncio.to_thread(party.handle, message)
                else:
                    reply = party.handle(message)
                if isinstance(message, m.Welcome):
                    stream.patience, self.talking = message.silence_seconds, True
                    self._away_since, self.welcomed = None, True
                elif reply:
                    await stream.send(reply)
                    self._pause = _FIRST_PAUSE
            return message
        except ProtocolError as error:
            await _leave(stream, m.Leave(f"The server broke the protocol: {error}"))
            raise ProtocolError(
                f"The server at {self.endpoint.described} broke the protocol: {error}. "
                "Tell its operator."
            ) from error
        except (ConsentError, Diverged) as error:
            await _leave(stream, m.Leave(str(error), isinstance(error, Diverged)))
            raise
        except SecureSplitError:
            # The message may name a column or a value, so it stays here.
            await _leave(stream, m.Leave("It has a problem of its own; its log says which."))
            raise
        finally:
            self.talking = False

    async def _wait_to_redial(self, cut: StreamCut) -> None:
        address = self.endpoint.described
        if fault := await _diagnosed(self.endpoint):
            raise InputError(fault)
        if self._away_since is None:
            self._away_since = time.monotonic()
            if self.welcomed:
                log.warning("Lost the server at %s: %s.", address, cut)
            log.info(
                "Waiting for the server at %s, for up to %g s.", address, self._connect_seconds
            )
        if (waited := time.monotonic() - self._away_since) >= self._connect_seconds:
            raise Unreachable(
                f"No server at {address} took this client in {waited:.0f} s ({cut}). Check "
                "--server and that it is running, or raise --connect-seconds."
            )
        await asyncio.sleep(self._pause * random.uniform(1, 1.5))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


async def _diagnosed(endpoint: Endpoint) -> str | None:
    """On a thread that nothing waits for at exit, since looking up a name can take long."""
    fault: Future[str | None] = Future()
    fault.set_running_or_notify_cancel()

    def diagnose() -> None:
        try:
            fault.set_result(endpoint.lasting_fault())
        except Exception as error:
            fault.set_exception(error)

    threading.Thread(target=diagnose, daemon=True).start()
    return await asyncio.wrap_future(fault)


def _unless_goodbye(message: m.Message) -> m.Message:
    if not isinstance(message, m.Goodbye):
        return message
    reason = m.quotable(message.reason)
    if message.outcome == "retry":
        raise StreamCut(reason)
    if message.outcome == "refused":
        raise InputError(f"The server refused: {reason}")
    raise RunError(f"The server ended this client's part: {reason}")


async def _leave(stream: Stream, leave: m.Leave) -> None:
    with contextlib.suppress(StreamCut, ProtocolError):
        stream.patience = _LEAVE_SECONDS
        await stream.send(leave)
        # Hanging up at once could discard the message before the server has read it.
        await stream.receive()
