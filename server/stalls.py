"""Time for which this process stood still, as in a VM migration, which no peer is to blame for."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from securesplit.proto import channel

_TICK_SECONDS = 0.25


@contextlib.asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[None]:
    """As `asyncio.timeout`, but a stall of any length counts as two ticks at most."""
    async with asyncio.timeout(None) as scope:
        countdown = _Countdown(scope, seconds)
        try:
            yield
        finally:
            countdown.timer.cancel()


class _Countdown:
    """A closure would refer to itself, and keep the task's result until the next collection."""

    def __init__(self, scope: asyncio.Timeout, seconds: float) -> None:
        self._scope, self._loop = scope, asyncio.get_running_loop()
        self._tick = min(_TICK_SECONDS, seconds / 10)
        self.timer = self._loop.call_later(self._tick, self._count, seconds, self._loop.time())

    def _count(self, left: float, since: float) -> None:
        now = self._loop.time()
        if (left := left - min(now - since, 2 * self._tick)) > 0:
            self.timer = self._loop.call_later(min(self._tick, left), self._count, left, now)
        else:
            self._scope.reschedule(now)


class StallWatch:
    """Notices a stall long enough for a peer to give up on its connection."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        # The wall clock, since the monotonic one may stop while a machine is suspended.
        self._seen = time.time()
        self._stall_ended = 0.0
        self._stopped = False
        self._tick()

    def stalled_since(self, moment: float) -> bool:
        """`moment` is of `time.time`. Any thread may ask, even before the loop has woken."""
        return self._overdue() or self._stall_ended > moment

    def stop(self) -> None:
        self._tick()
        self._stopped = True

    def _overdue(self) -> bool:
        return not self._stopped and time.time() - self._seen > channel.KEEPALIVE_SECONDS

    def _tick(self) -> None:
        if self._overdue():
            self._stall_ended = time.time()
        self._seen = time.time()
        if not self._stopped:
            self._loop.call_later(_TICK_SECONDS, self._tick)
