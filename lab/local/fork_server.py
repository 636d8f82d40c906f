"""Starts `python -m` commands by forking a process that has done their imports. Linux only.

Imports are most of a small run's time. The server does nothing but import and fork, so it has no
thread, connection or OpenMP team that a copy would lack. Each new process is the caller's own
child, with its own streams, environment, folder and command line.

This file needs only the standard library, since the tests also start a release's code with it.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import io
import json
import os
import pkgutil
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, Self

_SET_CHILD_SUBREAPER, _GET_CHILD_SUBREAPER = 36, 37
# Fields of /proc/PID/stat, counted from the one after the name.
_ARGUMENTS_START, _ARGUMENTS_END, _ENVIRONMENT_END = 45, 46, 48
_SECONDS = 600

_starting = threading.Lock()
_channels: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class ForkServer:
    """It ends when it is closed, or when its caller does."""

    def __init__(self, channel: socket.socket, pid: int, wait: Callable[[], object]) -> None:
        self._channel, self._pid, self._wait = channel, pid, wait

    @classmethod
    def spawn(cls, command: Sequence[str], environment: Mapping[str, str]) -> Self:
        """A new interpreter, which is safe from any program. `command` must lead to `main`."""
        ours, theirs = _socket_pair()
        with theirs:
            process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env=environment,
                start_new_session=True,
            )
        return cls(ours, process.pid, process.wait)

    @classmethod
    def fork(cls, modules: Iterable[str] = ()) -> Self:
        """A copy of this process, which must have done nothing but import so far."""
        ours, theirs = _socket_pair()
        _flush(sys.stdout, sys.stderr)
        if not (pid := os.fork()):
            with _ending_the_process():
                os.setsid()
                atexit._clear()
                for channel in _channels:
                    channel.close()
                serve(theirs, modules)
        theirs.close()
        return cls(ours, pid, lambda: os.waitpid(pid, 0))

    def start(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        streams: Sequence[int],
        folder: Path,
        new_session: bool = True,
    ) -> int:
        """Returns the new process's id, or raises OSError. `streams` become its 0, 1 and 2."""
        request = [command, dict(environment), str(folder), new_session]
        # A file, since an environment may be too large for one message.
        with _starting, _adopting(), os.fdopen(os.memfd_create("request"), "w+") as file:
            json.dump(request, file)
            file.seek(0)
            socket.send_fds(self._channel, [b"start"], [file.fileno(), *streams])
            # One from the new process once it is set up, and one from the server once it is ours.
            replies = [self._channel.recv(20) for _ in range(2)]
        if not all(replies):
            raise ConnectionError("the fork server has ended")
        return max(map(int, replies))

    def close(self) -> None:
        self._channel.close()
        with contextlib.suppress(ChildProcessError, ProcessLookupError):
            os.kill(self._pid, signal.SIGKILL)
            self._wait()


def preload(modules: Iterable[str]) -> None:
    """Import each `module`, or call each `module:function`."""
    gc.disable()
    for name in modules:
        # Whichever process needs it will meet the error again, and has a log to report it in.
        with contextlib.suppress(Exception):
            pkgutil.resolve_name(name)() if ":" in name else importlib.import_module(name)
    # A search for cycles would write to every object, and so copy the pages that are shared.
    gc.freeze()
    gc.enable()


def run_module(command: Sequence[str]) -> None:
    sys.argv = list(command[command.index("-m") + 1 :])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)


def serve(
    channel: socket.socket,
    modules: Iterable[str],
    run: Callable[[Sequence[str]], None] = run_module,
) -> None:
    preload(modules)
    while descriptors := socket.recv_fds(channel, 20, 4)[1]:
        if middle := os.fork():
            for descriptor in descriptors:
                os.close(descriptor)
            if os.waitpid(middle, 0)[1]:
                return
            channel.send(b"0")
            continue
        with _ending_the_process():
            # The middle process ends at once, and the caller adopts its child.
            if os.fork():
                os._exit(0)
            command = _set_up(*descriptors)
            with channel:
                channel.send(str(os.getpid()).encode())
            run(command)


def _socket_pair() -> tuple[socket.socket, socket.socket]:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(_SECONDS)
    _channels.add(ours)
    return ours, theirs


@contextlib.contextmanager
def _adopting() -> Iterator[None]:
    """Meanwhile, a descendant whose parent ends becomes our child."""
    prctl, before = ctypes.CDLL(None).prctl, ctypes.c_int()
    prctl(_GET_CHILD_SUBREAPER, ctypes.byref(before), 0, 0, 0)
    prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        yield
    finally:
        prctl(_SET_CHILD_SUBREAPER, before.value, 0, 0, 0)


def _set_up(request: int, *streams: int) -> list[str]:
    with os.fdopen(request) as file:
        command, environment, folder, new_session = json.load(file)
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdin = os.fdopen(0, closefd=False)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    sys.stderr = os.fdopen(2, "w", 1, errors="backslashreplace", closefd=False)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    tempfile.tempdir = None
    if new_session:
        os.setsid()
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    _show_as(command)
    return list(command)


def _show_as(command: Sequence[str]) -> None:
    """So that `ps` tells the processes apart. The kernel's copy of the environment, which nothing
    points to any more, gives further room for a line without breaks."""
    with contextlib.suppress(OSError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, fitting, end = (
            int(fields[n]) for n in (_ARGUMENTS_START, _ARGUMENTS_END, _ENVIRONMENT_END)
        )
        line = b"\0".join(map(os.fsencode, command))
        if len(line) >= fitting - start:
            line, fitting = line.replace(b"\0", b" ")[: end - start - 1], end
        if start:
            ctypes.memmove(start, line.ljust(fitting - start, b"\0"), fitting - start)


@contextlib.contextmanager
def _ending_the_process() -> Iterator[None]:
    """As Python would at the end of a program. A copy must not return into its parent's code."""
    status = 1
    try:
        try:
            yield
            status = 0
        except SystemExit as ended:
            if ended.code is None or isinstance(ended.code, int):
                status = ended.code or 0
            else:
                print(ended.code, file=sys.stderr)
        except BaseException:
            traceback.print_exc()
        threading._shutdown()  # type: ignore[attr-defined]
        # A plug-in may have left a file open. Those from before the fork are frozen, so not here.
        files = [one for one in gc.get_objects() if issubclass(type(one), io.IOBase)]
        atexit._run_exitfuncs()
        _flush(*files, sys.stdout, sys.stderr)
    finally:
        os._exit(status)


def _flush(*files: IO[Any] | None) -> None:
    for file in filter(None, files):
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def main(run: Callable[[Sequence[str]], None] = run_module) -> None:
    """The arguments name what to preload, and standard input is the channel."""
    channel = socket.socket(fileno=os.dup(0))
    os.dup2(1, 0)
    with _ending_the_process():
        serve(channel, sys.argv[1:], run)


if __name__ == "__main__":
    main()
