"""Writing files so that they are private, and a crash or a full disk never leaves half of one."""

import fcntl
import json
import os
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from securesplit.core.errors import InputError, RunError

JSON_FORMAT = 1
# Modes for what is never shared, such as a key, and for what anyone may read.
SECRET, PUBLIC = 0o600, 0o666


def _allowed() -> int:
    """The permissions that a new file or folder may have. The process's umask applies as well."""
    mask = os.environ.get("SECURESPLIT_UMASK") or "077"
    if not re.fullmatch("0?0[0-7]{2}", mask):
        raise InputError(
            f"SECURESPLIT_UMASK is {mask!r}. Give 077 to keep files private, 027 to let the group "
            "read them, or 007 to let it write as well."
        )
    return 0o777 & ~int(mask, 8)


def make_folder(folder: Path) -> None:
    """Make a folder and its missing parents, all private. Those that exist stay as they are."""
    if not folder.is_dir():
        for missing in reversed([each for each in (folder, *folder.parents) if not each.is_dir()]):
            missing.mkdir(_allowed(), exist_ok=True)


def _open(path: Path, how: str, mode: int | None) -> BinaryIO:
    make_folder(path.parent)
    mode = mode or 0o666 & _allowed()
    return open(path, how, opener=lambda name, flags: os.open(name, flags, mode))  # type: ignore[return-value]


def write_atomically(path: Path, data: bytes | Iterable[bytes], mode: int | None = None) -> None:
    """Without a mode, the file is its owner's alone, unless SECURESPLIT_UMASK says otherwise."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.unlink(missing_ok=True)
        with _open(partial, "xb", mode) as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_once(path: Path, data: bytes) -> None:
    """Of all who write `path`, on any machine that shares its folder, only the first succeeds."""
    own = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
    write_atomically(own, data)
    try:
        with suppress(FileExistsError):
            path.hardlink_to(own)
        own.unlink()
    except OSError as error:
        raise _unwritable(path, error) from error
    make_durable(path.parent)


def make_durable(path: Path) -> None:
    """Have a file's content, or a folder's list of files, outlast a power cut."""
    try:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
    except OSError as error:
        raise _unwritable(path, error) from error


def require_unused(folder: Path, fix: str = "Choose another --out") -> None:
    """Refuse a folder that holds anything, so that nothing is overwritten unasked."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists and is not an empty folder. {fix}.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Make the folder and hold it, so that two processes never write one run."""
    try:
        make_folder(folder)
        handle = os.open(folder, os.O_RDONLY)
    except OSError as error:
        raise InputError(f"Cannot use {folder}: {error.strerror}. Choose another --out.") from error
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise InputError(f"Another process is using {folder}. Stop it first.") from error
        yield
    finally:
        os.close(handle)


def write_json(path: Path, values: Mapping[str, Any], mode: int | None = None) -> None:
    text = json.dumps({"format": JSON_FORMAT, **values}, indent=1, ensure_ascii=False)
    write_atomically(path, f"{text}\n".encode(), mode)


def read_json(path: Path, newest: int = JSON_FORMAT) -> dict[str, Any]:
    try:
        values: dict[str, Any] = json.loads(path.read_bytes())
        version = values["format"]
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error!r}). Restore it.") from error
    if version not in range(1, newest + 1):
        raise InputError(f"{path} has format {version}, which is too new. Upgrade SecureSplit.")
    return values


@contextmanager
def appending(path: Path) -> Iterator[BinaryIO]:
    """A log, open after its last whole line. Half a line, as a crash leaves, is cut off."""
    try:
        # A line that another thread is still writing would look torn.
        with _locked(path) as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"", b"\n"):
                file.seek(0)
                file.seek(file.truncate(sum(map(len, whole_lines(file)))))
            yield file
    except OSError as error:
        raise _unwritable(path, error) from error


@contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    while True:
        with _open(path, "a+b", None) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            # `rewrite_log` may have replaced it meanwhile.
            if path.exists() and os.path.samestat(os.fstat(file.fileno()), path.stat()):
                yield file
                return


def settled_lines(path: Path) -> Iterator[bytes]:
    """The whole lines that a log has now, read without holding up those who are `appending`."""
    with appending(path) as file:
        left = file.tell()
    with path.open("rb") as file:
        while left > 0 and (line := file.readline()):
            left -= len(line)
            yield line


def rewrite_log(path: Path, change: Callable[[bytes], bytes], mode: int | None = None) -> None:
    """Replace each whole line of a log that others may be `appending` to. They wait only while
    its newest lines are copied."""

    def lines(file: BinaryIO) -> Iterator[bytes]:
        done = 0
        for line in settled_lines(path):
            done += len(line)
            yield change(line)
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(done)
        yield from map(change, whole_lines(file))

    with path.open("r+b") as file:
        write_atomically(path, lines(file), mode)


def json_line(entry: Mapping[str, Any]) -> bytes:
    return json.dumps(entry, separators=(",", ":")).encode() + b"\n"


def whole_lines(file: BinaryIO) -> Iterator[bytes]:
    return (line for line in file if line.endswith(b"\n"))


def append_line(
    path: Path, record: Mapping[str, Any], header: Mapping[str, Any] | None = None
) -> None:
    """Add a record to a JSON Lines file. An empty file gets the header first."""
    with appending(path) as file:
        for entry in [header, record] if header and not file.tell() else [record]:
            file.write(json_line(entry))


def _unwritable(path: Path, error: OSError) -> RunError:
    return RunError(
        f"Could not write {path}: {error.strerror}. What was saved before is intact. "
        "Free some space or mend the folder's permissions, and try again."
    )
