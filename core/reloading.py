"""Reading a served file again on a signal, and only once it is whole and sound."""

import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, Protocol, TypeVar

from securesplit.core.errors import InputError
from securesplit.core.globs import matches

log = logging.getLogger(__name__)

# The ways in which a file is unlike the training data, each with the columns that show it.
Problems = dict[str, list[str]]

_SETTLE_SECONDS = 1.0
_TAIL_BYTES, _MOST_NAMES = 4096, 12
# gzip, Parquet and safetensors state their own length, so their readers notice a cut.
_BINARY_STARTS, _BINARY_SUFFIX = (b"\x1f\x8b", b"PAR1"), ".safetensors"


class ReloadRequest:
    """SIGHUP asks for a reload, and SIGUSR1 for one that takes a file which looks wrong."""

    def __init__(self) -> None:
        self._signal: int | None = None

    def listen(self) -> None:
        """From now on neither signal ends the process. Call it before the slow imports."""
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGHUP, signal.SIGUSR1):
                signal.signal(number, self._note)
                # Libraries that are reading a file need not expect EINTR.
                signal.siginterrupt(number, False)

    def _note(self, number: int, _: object) -> None:
        self._signal = number

    def make(self) -> None:
        self._signal = signal.SIGHUP

    @property
    def made(self) -> bool:
        return self._signal is not None

    def take(self) -> bool:
        """Clear the request, and return whether the file is to be taken as it is."""
        number, self._signal = self._signal, None
        return number == signal.SIGUSR1


class _Rows(Protocol):
    @property
    def ids(self) -> Sequence[str]: ...

    @property
    def problems(self) -> Problems: ...


R = TypeVar("R", bound=_Rows)


class ServedFile(Generic[R]):
    """A CSV file has no mark at its end, so a new one is compared with the one being served.

    The first file is never refused, since there is nothing else to serve.
    """

    def __init__(self, path: Path | str, read: Callable[[], R]) -> None:
        """Text in place of a path is the name of rows that are in no file, such as a query's."""
        self.path = path
        self._read = read
        self._last_line = _last_line(path)
        self.rows = read()
        warn_of(path, self.rows.problems)

    def reload(self, as_it_is: bool) -> None:
        """Replace `rows`, or raise InputError and leave them."""
        before, began = _stamp(self.path), time.monotonic()
        last_line, rows = _last_line(self.path), self._read()
        time.sleep(max(began + _SETTLE_SECONDS - time.monotonic(), 0))
        if _stamp(self.path) != before:
            raise InputError(f"{self.path} is still being written. Signal again when it is whole.")
        if not as_it_is and (sign := self._sign_of_a_cut(rows, last_line)):
            raise InputError(
                f"{self.path} looks cut short: {sign}. Send SIGHUP again when it is whole, or "
                "SIGUSR1 to serve it as it is."
            )
        if not as_it_is and (news := _news(rows.problems, self.rows.problems)):
            raise InputError(
                f"{_unlike(self.path, news)} Mend it and send SIGHUP again, or send SIGUSR1 to "
                "serve it as it is."
            )
        warn_of(self.path, rows.problems)
        self.rows, self._last_line = rows, last_line

    def _sign_of_a_cut(self, rows: R, last_line: bytes | None) -> str | None:
        # People are erased now and then, but from anywhere in the file.
        lost = (old := len(self.rows.ids)) - (new := len(rows.ids))
        at_the_end = lost > max(old / 100, 1) and rows.ids == self.rows.ids[:new]
        if lost > old / 10 or at_the_end:
            return f"it has {new:,} rows, where there were {old:,}"
        if last_line and self._last_line == b"":
            return "its last line has no line end, as it had before"
        if last_line and (self._last_line or b"")[:-1].startswith(last_line):
            return "its last line has lost its end"
        return None


def warn_of(path: object, problems: Problems) -> None:
    if problems:
        log.warning("%s Its answers may be wrong.", _unlike(path, problems))


def _unlike(path: object, problems: Problems) -> str:
    def listed(names: list[str]) -> str:
        more = f" and {len(names) - _MOST_NAMES} more" * (len(names) > _MOST_NAMES)
        return ", ".join(map(repr, names[:_MOST_NAMES])) + more

    found = "; ".join(f"{kind} in {listed(names)}" for kind, names in problems.items())
    return f"{path} is unlike the training data: it has {found}."


def _news(problems: Problems, accepted: Problems) -> Problems:
    """What the file being served has too was accepted with it."""
    return {
        kind: new
        for kind, names in problems.items()
        if (new := [name for name in names if name not in accepted.get(kind, ())])
    }


def _stamp(path: Path | str) -> list[tuple[int, int, int]]:
    """Changes with any write to the file, or to a folder's files."""
    try:
        tops = matches(path) if isinstance(path, Path) else []
        found = [one.stat() for top in tops for one in (top, *sorted(top.rglob("*")))]
    except OSError:
        return []  # The reader says what is wrong.
    return [(one.st_ino, one.st_size, one.st_mtime_ns) for one in found]


def _last_line(path: Path | str) -> bytes | None:
    """What follows the last line end of a text file; None for anything else."""
    if isinstance(path, str) or not path.is_file() or path.suffix == _BINARY_SUFFIX:
        return None
    try:
        with path.open("rb") as file:
            if file.read(4).startswith(_BINARY_STARTS):
                return None
            file.seek(max(file.seek(0, os.SEEK_END) - _TAIL_BYTES, 0))
            tail = file.read(_TAIL_BYTES)
    except OSError:
        return None
    # UTF-16 pads a line end with a zero byte.
    return tail.replace(b"\r", b"\n").rpartition(b"\n")[2].strip(b"\0")
