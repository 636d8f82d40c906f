"""Shows the log: as text with progress bars, or as one JSON object a line."""

import contextlib
import datetime
import io
import json
import logging
import sys
import time
from collections.abc import Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from securesplit.core.text import printable

# Without a terminal there are no bars, only a line this often.
_LINE_SECONDS = 10.0
_STYLES = {logging.WARNING: ("Warning: ", "yellow"), logging.ERROR: ("Error: ", "bold red")}


def plain(text: object) -> Text:
    """Users' text as text: no markup, and no control character that a terminal would obey."""
    return Text("\n".join(map(printable, str(text).split("\n"))))


def escape_unprintable() -> None:
    """Print what the terminal's encoding lacks as an escape, as standard error does."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


class _JsonLines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        entry: dict[str, Any] = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if progress := getattr(record, "progress", None):
            entry["progress"] = progress
        # A process must be able to save and stop after whoever read its log has gone.
        with contextlib.suppress(OSError):
            print(json.dumps(entry), file=sys.stderr, flush=True)


class _Screen(logging.Handler):
    def __init__(self, verbose: bool) -> None:
        super().__init__()
        self._verbose = verbose
        self._console = Console(stderr=True, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description:<18}", markup=False),
            BarColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
        )
        self._tasks: dict[str, TaskID] = {}
        self._last_line = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self._show(record.getMessage(), **progress)
        elif self._verbose or record.levelno >= logging.WARNING:
            label, style = _STYLES.get(record.levelno, ("", ""))
            line = Text.assemble((label, style), plain(record.getMessage()))
            self._console.print(line, soft_wrap=True)

    def _show(self, line: str, task: str, done: int, total: int, note: str) -> None:
        if self._console.is_terminal:
            if task not in self._tasks:
                self._bars.start()
                self._tasks[task] = self._bars.add_task(task, note=note)
            self._bars.update(self._tasks[task], completed=done, total=total, note=note)
        elif time.monotonic() - self._last_line > _LINE_SECONDS:
            self._last_line = time.monotonic()
            self._console.print(plain(line), soft_wrap=True)

    def close(self) -> None:
        if self._tasks:
            self._bars.stop()
        super().close()


@contextlib.contextmanager
def showing_logs(verbose: bool, as_json: bool = False) -> Iterator[None]:
    """Warnings and progress are always shown, and with `verbose` the rest as well."""
    logger = logging.getLogger("securesplit")
    if not as_json and any(isinstance(one, _Screen) for one in logger.handlers):
        yield  # Another thread's party shows them already.
        return
    handler = _JsonLines() if as_json else _Screen(verbose)
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
        handler.close()
