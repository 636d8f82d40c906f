"""How a local run's processes come to be: forked on Linux, and elsewhere each started afresh."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

from securesplit.core.config.job import Job
from securesplit.core.errors import RunError
from securesplit.lab.local import fork_server
from securesplit.lab.local.fork_server import ForkServer, preload

# The system libraries of macOS do not survive a fork.
_FORKS = sys.platform == "linux"
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS")

_PARTY = (
    "securesplit.cli",
    __name__,
    "securesplit.client.main",
    "securesplit.client.vertical.party",
)
_SCORES = ("securesplit.core.scores.library:lightgbm", "scipy.optimize", "scipy.special")
_TORCH = (
    "securesplit.client.vertical.network",
    "securesplit.server.main",
    "securesplit.server.report.page:compile_templates",
    "securesplit.summary",
)
_SMALL_TABLE_BYTES, _SMALL_BATCH = 50_000, 128
_POLL_SECONDS = 0.01


def share_cores(cores: int, parties: int) -> tuple[int, int]:
    """Threads for the server and for each party. The two sides compute in turn, and of many cores
    half are usually the others' twins."""
    useful = max(cores // 2, min(cores, 2))
    return useful, max(useful // parties, 1)


def takes_small_steps(job: Job) -> bool:
    """Whether waking a second thread would cost the server more than the thread saves."""
    path = job.labels.path if job.labels else None
    few_rows = bool(path and path.is_file() and path.stat().st_size < _SMALL_TABLE_BYTES)
    # The filter's layouts magnify rounding, which depends on the count of threads.
    filtered = any(defense.name == "securesplit" for defense in job.defenses)
    return few_rows and (job.train.batch_size or 0) <= _SMALL_BATCH and not filtered


def with_threads(threads: int) -> dict[str, str]:
    """The environment for a child. Thread counts that the user has set stand."""
    # Spinning threads would take the cores from the process whose turn it is.
    waiting = {"OMP_WAIT_POLICY": "PASSIVE"}
    return dict.fromkeys(_THREAD_SETTINGS, str(threads)) | waiting | os.environ


def raise_threads(environment: Mapping[str, str]) -> None:
    """A fork server loads its libraries for one thread. Give them what `environment` asks."""
    openmp, blas = (_count(environment, name) for name in _THREAD_SETTINGS[:2])
    if max(openmp, blas) > 1:
        threadpool_limits({"openmp": openmp, "blas": blas})
    if (torch := sys.modules.get("torch")) and openmp > 1:
        torch.set_num_threads(_count(environment, "MKL_NUM_THREADS", openmp))


def _count(environment: Mapping[str, str], name: str, default: int = 1) -> int:
    outermost = environment.get(name, "").partition(",")[0].strip()
    return max(int(outermost), 1) if outermost.isdecimal() else default


def _one_thread() -> dict[str, str]:
    return with_threads(1) | dict.fromkeys(_THREAD_SETTINGS, "1")


class Forked:
    """A fork server's process, with as much of `subprocess.Popen` as a run needs."""

    def __init__(
        self, server: ForkServer, command: Sequence[str], environment: Mapping[str, str]
    ) -> None:
        self._status: int | None = None
        self._lock = threading.RLock()
        (reading, to_child), (from_child, writing) = os.pipe(), os.pipe()
        self.stdin, self.stderr = os.fdopen(to_child, "wb"), os.fdopen(from_child, "rb")
        streams = (reading, os.open(os.devnull, os.O_WRONLY), writing)
        try:
            self.pid = server.start(command, environment, streams, Path.cwd())
        except OSError as error:
            self.stdin.close()
            self.stderr.close()
            raise RunError(
                f"Could not start a process ({error}). Check that memory is free, and continue "
                "the run with --resume."
            ) from error
        finally:
            for stream in streams:
                os.close(stream)

    def poll(self) -> int | None:
        with self._lock:
            try:
                if self._status is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                    self._status = os.waitstatus_to_exitcode(ended[1])
            except ChildProcessError:
                self._status = 0  # The program ignores SIGCHLD, so the status is lost.
            return self._status

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() >= deadline:
                raise subprocess.TimeoutExpired(str(self.pid), timeout)
            time.sleep(_POLL_SECONDS)
        return status

    def send_signal(self, number: int) -> None:
        with self._lock:
            if self.poll() is None:
                os.kill(self.pid, number)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


@dataclass(frozen=True)
class ForkServers:
    """With None, a process is started afresh."""

    with_torch: ForkServer | None = None
    for_partners: ForkServer | None = None
    """For honest ones, who in a score model have no PyTorch."""


_ready: ContextVar[ForkServers | None] = ContextVar("fork servers", default=None)


@contextlib.contextmanager
def fork_servers(job: Job) -> Iterator[ForkServers]:
    """Those of `forking_from_here`, or else new interpreters."""
    if not _FORKS or _ready.get():
        yield _ready.get() or ForkServers()
        return
    with contextlib.ExitStack() as stack:

        def spawn(*modules: str) -> ForkServer:
            command = [sys.executable, "-P", "-m", fork_server.__name__, *modules]
            return stack.enter_context(contextlib.closing(ForkServer.spawn(command, _one_thread())))

        with_torch = spawn(*_party_modules(job), *_TORCH)
        yield ForkServers(with_torch, spawn(*_party_modules(job)) if job.scores else with_torch)


@contextlib.contextmanager
def forking_from_here(job: Job) -> Iterator[None]:
    """Have this process's own imports serve the runs within, so that they are done only once.
    It is for a command that has only just begun. A program with threads cannot be copied."""
    if not _FORKS or len(list(Path("/proc/self/task").iterdir())) > 1:
        yield
        return
    with contextlib.ExitStack() as stack:

        def fork() -> ForkServer:
            return stack.enter_context(contextlib.closing(ForkServer.fork()))

        with _environment(_one_thread()):
            preload(_party_modules(job))
            for_partners = fork() if job.scores else None
            preload(_TORCH)
            with_torch = fork()
        raise_threads(with_threads(share_cores(os.cpu_count() or 1, 1)[0]))
        servers = ForkServers(with_torch, for_partners or with_torch)
        stack.callback(_ready.reset, _ready.set(servers))
        yield


def _party_modules(job: Job) -> tuple[str, ...]:
    return _PARTY + _SCORES * job.scores


@contextlib.contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
