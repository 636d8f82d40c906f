"""A job's server and parties as real processes on loopback, under mutual TLS."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from securesplit.core.config.job import Job, PluginConfig
from securesplit.core.storage.run_folder import RunFolder
from securesplit.core.tables.sources.frames import portable
from securesplit.core.tls.authority import issue_trial
from securesplit.lab.local.folders import board_folder, party_folder, party_seed
from securesplit.lab.local.keys import PINS, key_file, write_seals
from securesplit.lab.local.launcher import fork_servers, share_cores, takes_small_steps
from securesplit.lab.local.process import SERVER, Process
from securesplit.server.parties.faults import FaultRecord
from securesplit.server.training.result import read_result

_HOST = "127.0.0.1"
_STOP_SECONDS = 15.0
_HEARSAY_SECONDS = 4.0


class Cluster:
    """Any process can be started again, and takes up where its folder left off."""

    process_type = Process

    def __init__(self, job: Job, run: Path, scratch: Path, known_labels: Path | None) -> None:
        self.job = job
        self.processes: dict[str, Process] = {}
        self._run = run
        self._known_labels = known_labels
        self._job_file = scratch / "job.yaml"
        servers = job.for_server().model_copy(
            update={"labels": job.labels and portable(job.labels, scratch)}
        )
        self._job_file.write_text(servers.model_dump_json(exclude={"attack"}), encoding="utf-8")
        self._certificates = scratch / "certificates"
        issue_trial(self._certificates, job.members, [_HOST])
        self._seals = scratch / "seals"
        if job.horizontal:
            write_seals(job, self._seals)
        with socket.create_server((_HOST, 0)) as probe:
            self.address = f"{_HOST}:{probe.getsockname()[1]}"
        self.routes: dict[str, str] = {}
        """For a party that is not to dial the server directly, the address that it dials."""
        self.attacks: dict[str, PluginConfig] = {}
        if job.attack:
            self.attacks = dict.fromkeys(job.attack.parties, job.attack)
        self.cores = os.cpu_count() or 1
        """To be shared among the processes."""
        self._exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._exits.enter_context(terminating_like_ctrl_c())
        self._forks = self._exits.enter_context(fork_servers(self.job))
        return self

    def __exit__(self, *_: object) -> None:
        """The server goes first, since it needs the parties in order to save."""
        if server := self.processes.get(SERVER):
            server.stop(_STOP_SECONDS)
        for process in self.processes.values():
            process.popen.terminate()
        for process in self.processes.values():
            process.stop(_STOP_SECONDS)
        self._exits.close()

    def start_all(self) -> None:
        for name in (SERVER, *self.job.members):
            self.start(name)

    def start(self, name: str) -> None:
        servers, parties = share_cores(self.cores, len(self.job.parties))
        if name == SERVER:
            arguments, log_name, threads = self._server_arguments(), "server", servers
            threads = 1 if takes_small_steps(self.job) else threads
        else:
            arguments, log_name, threads = self._party_arguments(name), f"party-{name}", parties
        log_file = RunFolder(self._run).logs / f"{log_name}.jsonl"
        forks = self._forks.for_partners if arguments[0] == "client" else self._forks.with_torch
        self.processes[name] = self.process_type(name, arguments, log_file, threads, forks)

    def wait(self) -> None:
        """Return when the run is finished; raise the error of whatever process ends it early."""
        server = self.processes[SERVER]
        while not server.wait(0.1):
            # A party that ends because the server told it to is not the cause.
            if (failed := self.failed_party()) and not server.wait(_HEARSAY_SECONDS):
                raise failed.failure()
        if server.exit_code:
            raise server.failure()
        ended, absent = time.monotonic(), read_result(self._run)["absent"]
        for name, process in self.processes.items():
            # One that was not there at the end may still be dialling.
            seconds = _HEARSAY_SECONDS if name in absent else _STOP_SECONDS
            process.wait(max(ended + seconds - time.monotonic(), 0))

    def failed_party(self) -> Process | None:
        """A party whose end leaves the server nothing but to wait."""
        for name in self.job.members:
            process = self.processes[name]
            if process.exit_code == 2 or (process.exit_code and self._is_needed(name)):
                return process
        return None

    def _is_needed(self, party: str) -> bool:
        recovery = self.job.recovery
        if recovery.policy != "wait":
            return False
        return not FaultRecord(self._run, recovery.max_faults).barred(party)

    def _server_arguments(self) -> list[str]:
        flags = {
            "listen": self.address,
            "out": self._run,
            "identity": self._certificates / "server",
            "seed": self.job.train.seed,
        }
        return ["server", str(self._job_file), "--resume", *_flags(flags)]

    def _party_arguments(self, name: str) -> list[str]:
        job = self.job
        flags = {
            "server": self.routes.get(name, self.address),
            "out": party_folder(self._run, name),
            "identity": self._certificates / "parties" / name,
            "seed": party_seed(job, name),
        }
        if job.horizontal:
            flags |= {"seal-key": key_file(self._seals, name), "pins": self._seals / PINS}
        if (source := job.parties.get(name)) is None:
            return ["fed-server", str(self._job_file), "--resume", *_flags(flags)]
        own = self._job_file.with_name(f"party-{name}.yaml")
        source = source.model_copy(update={"reasons": job.scores and source.reasons})
        source = portable(source, own.parent)
        own.write_text(source.model_dump_json(exclude_none=True), encoding="utf-8")
        flags |= {"name": name, "config": own}
        flags |= {"id-setting": f"parties.{name}.id", "device": job.device, "mode": job.mode}
        common = ["--resume", "--allow-plain-ids", *_flags(flags)]
        # Whoever runs the whole job holds every file, and can ask for an audit afterwards.
        common.append("--no-exposure")
        if not (attack := self.attacks.get(name)):
            return ["client", *common]
        armed = {"attack": attack.name, "known-labels": self._known_labels}
        armed["collude"] = board_folder(job, self._run)
        options = [f"--set={key}={json.dumps(value)}" for key, value in attack.options.items()]
        return ["attacker", *common, *_flags(armed), *options]


@contextlib.contextmanager
def terminating_like_ctrl_c() -> Iterator[None]:
    """So that SIGTERM too has the server save, and the trial's keys removed."""
    in_main = threading.current_thread() is threading.main_thread()
    if not in_main or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _flags(values: dict[str, Any]) -> list[str]:
    return [f"--{key}={value}" for key, value in values.items() if value is not None]
