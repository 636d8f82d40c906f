"""Ctrl-C and SIGTERM as a request, which the server honours once it can save."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

from securesplit.core.errors import RunError

_GRACE_SECONDS = 4.0


class Stopped(RunError):
    def __init__(self) -> None:
        super().__init__("The server was stopped. Continue the run with --resume.")


class Paused(Stopped):
    """The run has reached the epoch at which it was to be saved and left."""


class StopRequest:
    def __init__(self) -> None:
        self._since: float | None = None

    @property
    def made(self) -> bool:
        return self._since is not None

    def make(self) -> None:
        self._since = self._since or time.monotonic()

    def check(self, grace: bool = False) -> None:
        """Raise Stopped if asked to; with `grace`, only after time to end a step and save."""
        if self._since and time.monotonic() >= self._since + (_GRACE_SECONDS if grace else 0):
            raise Stopped

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        in_main = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
        before = [signal.signal(number, lambda *_: self.make()) for number in numbers]
        try:
            yield
        finally:
            for number, handler in zip(numbers, before, strict=True):
                signal.signal(number, handler)
