"""Where a chaos test runs, and how a fault is inflicted there."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from securesplit.attacks.protocol.relay import Relay
from securesplit.core.config.job import Job
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError, RunError
from securesplit.core.globs import glob_root
from securesplit.lab.chaos.reference import reference_job, with_tripwire
from securesplit.lab.chaos.scenario import Scenario
from securesplit.lab.chaos_caller import call_until
from securesplit.lab.chaos_tripwire import Tripwire
from securesplit.lab.local.cluster import Cluster
from securesplit.lab.local.folders import party_folder
from securesplit.lab.local.launcher import with_threads
from securesplit.lab.local.process import SERVER
from securesplit.lab.local.runner import prepared

REFERENCE_SECONDS = 24 * 3600
_SIGNAL_SECONDS = 30


class ChaosBackend(Protocol):
    """`kill`, `freeze` and `disconnect` return the proof that they took effect, or None."""

    run: Path
    """The server's folder."""
    reference: Path
    holds: Path
    """The folder of the tripwire and the caller."""

    def folder(self, party: str) -> Path: ...

    def train_reference(self) -> None: ...

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Start every side, and leave nothing running afterwards."""

    def serving(
        self, parties: Sequence[str]
    ) -> contextlib.AbstractContextManager[Mapping[str, Path]]:
        """Within `running`, once the run has finished: start the server, these parties and the
        caller. Gives each side's file, which is a copy that may be spoilt."""

    def ended_side(self) -> str | None:
        """A serving side whose process has ended."""

    def hang_up(self, name: str) -> None:
        """SIGHUP."""

    def kill(self, name: str) -> str | None:
        """SIGKILL, followed by a restart."""

    def freeze(self, name: str) -> str | None: ...

    def thaw(self, name: str) -> None: ...

    def disconnect(self, party: str) -> str | None: ...

    def reconnect(self, party: str) -> None: ...

    def log(self, party: str) -> str: ...

    def finished(self) -> bool:
        """Whether the run has ended well. Raises RunError if the server has given up."""


def require_success(ended: subprocess.CompletedProcess[str], what: str) -> None:
    if ended.returncode:
        said = "\n".join(ended.stderr.strip().splitlines()[-8:])
        raise (InputError if ended.returncode == 2 else RunError)(f"{what} failed:\n{said}")


def served_files(job: Job) -> dict[str, Path]:
    assert job.labels
    tables: dict[str, TableConfig] = {**job.parties, SERVER: job.labels}
    files = {name: one.path for name, one in tables.items() if one.path}
    if files.keys() != tables.keys() or any(map(glob_root, files.values())):
        raise InputError("This scenario works on copies of the tables. Give each as one file.")
    return files


def _on_copies(job: Job, folder: Path) -> Job:
    copies = {}
    for name, path in served_files(job).items():
        copies[name] = {"path": folder / name / path.name}
        (folder / name).mkdir(parents=True)
        (shutil.copytree if path.is_dir() else shutil.copyfile)(path, folder / name / path.name)
    assert job.labels
    parties = {name: party.model_copy(update=copies[name]) for name, party in job.parties.items()}
    return job.model_copy(
        update={"parties": parties, "labels": job.labels.model_copy(update=copies[SERVER])}
    )


class _ServingCluster(Cluster):
    @property
    def caller_identity(self) -> Path:
        return self._certificates / "caller"

    def _server_arguments(self) -> list[str]:
        return [*super()._server_arguments(), "--serve"]

    def _party_arguments(self, name: str) -> list[str]:
        return [*super()._party_arguments(name), "--serve"]


class ProcessBackend:
    """Local processes on loopback, each on one thread, so that their weights can be compared."""

    _cluster: Cluster

    def __init__(self, scenario: Scenario, out: Path) -> None:
        self.run, self.reference, self.holds = out / "run", out / "reference", out / "holds"
        self._scenario = scenario
        self._relays: dict[str, Relay] = {}

    def folder(self, party: str) -> Path:
        return party_folder(self.run, party)

    def train_reference(self) -> None:
        job = self.holds / "reference.yaml"
        job.write_text(json.dumps(reference_job(self._scenario)), encoding="utf-8")
        command = ["run", str(job), f"--out={self.reference}", "--in-process"]
        ended = subprocess.run(
            [sys.executable, "-P", "-m", "securesplit", *command],
            capture_output=True,
            text=True,
            env=with_threads(1),
            timeout=REFERENCE_SECONDS,
        )
        require_success(ended, "The undisturbed run")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        job = with_tripwire(self._scenario.job, Tripwire.__module__, self.holds)
        with prepared(job) as (job, scratch, _), contextlib.ExitStack() as stack:
            self._cluster = cluster = Cluster(job, self.run, scratch, None)
            cluster.attacks, cluster.cores = self._scenario.attacks, 1
            for party in {f.party for f in self._scenario.faults if f.fault == "disconnect"}:
                relay = stack.enter_context(contextlib.closing(Relay(cluster.address)))
                self._relays[party], cluster.routes[party] = relay, relay.address
            stack.enter_context(cluster)
            cluster.start_all()
            yield

    @contextlib.contextmanager
    def serving(self, parties: Sequence[str]) -> Iterator[Mapping[str, Path]]:
        with TemporaryDirectory(prefix="securesplit-") as scratch:
            job = _on_copies(self._cluster.job, Path(scratch, "data"))
            self._cluster = cluster = _ServingCluster(job, self.run, Path(scratch), None)
            cluster.cores, stop = 1, threading.Event()
            calling = (stop, cluster.address, cluster.caller_identity, self.holds)
            caller = threading.Thread(target=call_until, args=calling, daemon=True)
            with cluster:
                for name in (SERVER, *parties):
                    cluster.start(name)
                caller.start()
                try:
                    yield {name: served_files(job)[name] for name in cluster.processes}
                finally:
                    stop.set()
                    caller.join(_SIGNAL_SECONDS)

    def ended_side(self) -> str | None:
        processes = self._cluster.processes
        return next((name for name in processes if processes[name].exit_code is not None), None)

    def hang_up(self, name: str) -> None:
        self._cluster.processes[name].popen.send_signal(signal.SIGHUP)

    def kill(self, name: str) -> str | None:
        process = self._cluster.processes[name]
        was_running = process.exit_code is None
        process.popen.kill()
        process.stop(_SIGNAL_SECONDS)
        self._cluster.start(name)
        return "ended by SIGKILL" if was_running and process.exit_code == -signal.SIGKILL else None

    def freeze(self, name: str) -> str | None:
        process = self._cluster.processes[name]
        if process.exit_code is not None:
            return None
        process.popen.send_signal(signal.SIGSTOP)
        _, status = os.waitpid(process.popen.pid, os.WUNTRACED)
        return "stopped by SIGSTOP" if os.WIFSTOPPED(status) else None

    def thaw(self, name: str) -> None:
        self._cluster.processes[name].popen.send_signal(signal.SIGCONT)

    def disconnect(self, party: str) -> str | None:
        return "its connection was cut" if self._relays[party].cut() else None

    def reconnect(self, party: str) -> None:
        """The relay takes new connections all along."""

    def log(self, party: str) -> str:
        path = self._cluster.processes[party].log_file
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""

    def finished(self) -> bool:
        if self._cluster.processes[SERVER].exit_code is None and not self._cluster.failed_party():
            return False
        self._cluster.wait()
        return True
