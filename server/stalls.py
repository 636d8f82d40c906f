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
    loop, tick = asyncio.get_running_loop(), min(_TICK_SECONDS, seconds / 10)
    timer: asyncio.TimerHandle

    def count(left: float, since: float) -> None:
        nonlocal timer
        now = loop.time()
        if (left := left - min(now - since, 2 * tick)) > 0:
            timer = loop.call_later(min(tick, left), count, left, now)
        else:
            scope.reschedule(now)

    async with asyncio.timeout(None) as scope:
        timer = loop.call_later(tick, count, seconds, loop.time())
        try:
            yield
        finally:
            timer.cancel()
            # It refers to itself, and would keep the task and its result until a collection.
            del count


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
