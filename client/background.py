"""A client's work on a thread and an event loop of its own, for a program that has other work."""

import asyncio
import contextlib
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError, Future, wait
from typing import Any

from securesplit.core.errors import RunError

# Runs a coroutine, and says whether that ended by itself and was not stopped.
Runner = Callable[[Coroutine[Any, Any, None]], bool]


class Background:
    def __init__(self) -> None:
        self.outcome: Future[None] = Future()
        self.outcome.set_running_or_notify_cancel()
        self._stop: Future[None] = Future()

    def start(self, work: Callable[[], None]) -> None:
        """`work` waits only by `run` and `sleep`, so that it can be stopped."""

        def report() -> None:
            try:
                work()
            except BaseException as error:
                self.outcome.set_exception(error)
            else:
                self.outcome.set_result(None)

        threading.Thread(target=report, daemon=True).start()

    def stop(self, seconds: float) -> None:
        """From any thread. It takes effect between two requests, and is waited for so long."""
        self._stop.cancel()
        wait([self.outcome], seconds)

    def sleep(self, seconds: float) -> None:
        try:
            self._stop.result(seconds)
        except TimeoutError:
            pass
        except CancelledError:
            raise RunError("Stopped before the server answered.") from None

    def run(self, work: Coroutine[Any, Any, None]) -> bool:
        return asyncio.run(self._until_stopped(work))

    async def _until_stopped(self, work: Coroutine[Any, Any, None]) -> bool:
        loop, task = asyncio.get_running_loop(), asyncio.create_task(work)
        loop.set_exception_handler(_unless_woken_in_vain)

        def cancel(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has ended already.
                loop.call_soon_threadsafe(task.cancel)

        self._stop.add_done_callback(cancel)
        return await completes(task)


async def completes(task: asyncio.Task[None]) -> bool:
    try:
        await task
    except asyncio.CancelledError:
        return False
    return True


def _unless_woken_in_vain(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    """gRPC wakes every loop of the process for one event, and all but the first find none."""
    if not isinstance(context.get("exception"), BlockingIOError):
        loop.default_exception_handler(context)
