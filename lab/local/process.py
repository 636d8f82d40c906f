"""One child process of a local run, with its log kept in a file and passed on."""

import contextlib
import json
import logging
import subprocess
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from securesplit.core.errors import InputError, RunError, SecureSplitError
from securesplit.core.files import appending
from securesplit.core.progress import report_progress
from securesplit.lab.local.fork_server import ForkServer
from securesplit.lab.local.launcher import Forked, with_threads

log = logging.getLogger(__name__)

# No party can have this name.
SERVER = "the server"


class Process:
    popen: subprocess.Popen[bytes] | Forked

    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        log_file: Path,
        threads: int,
        server: ForkServer | None = None,
    ) -> None:
        """It gets a session of its own: Ctrl-C must reach the launcher alone, which has the run's
        server save before it stops."""
        self.name = name
        self.log_file = log_file
        self._error: str | None = None
        command = [sys.executable, "-P", "-m", "securesplit.lab.local.child"]
        command += [*arguments, "--log-format=json"]
        environment = with_threads(threads) | {"no_grpc_proxy": "localhost,127.0.0.1"}
        if server:
            self.popen = Forked(server, command, environment)
        else:
            self.popen = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                env=environment,
                start_new_session=True,
            )
        self._reader = threading.Thread(target=self._read, args=[self.popen.stderr], daemon=True)
        self._reader.start()

    @property
    def exit_code(self) -> int | None:
        return self.popen.poll()

    def wait(self, seconds: float) -> bool:
        try:
            self.popen.wait(seconds)
        except subprocess.TimeoutExpired:
            return False
        return True

    def stop(self, seconds: float) -> None:
        """Ask it to end, and kill it if it has not after this long."""
        self.popen.terminate()
        if not self.wait(seconds):
            self.popen.kill()
            self.wait(seconds)
        self._reader.join(seconds)
        if self.popen.stdin:
            self.popen.stdin.close()

    def failure(self) -> SecureSplitError:
        """The error that ended it."""
        self._reader.join(5)
        if self._error is None:
            return RunError(
                f"The process of {self.name} ended with status {self.exit_code}; see "
                f"{self.log_file}. Continue the run with --resume."
            )
        return (InputError if self.exit_code == 2 else RunError)(self._error)

    def _read(self, stream: IO[bytes]) -> None:
        with stream:
            for line in stream:
                try:
                    entry = json.loads(line)
                    level, message = entry["level"], entry["message"]
                except (KeyError, TypeError, ValueError):
                    level = None  # A library has printed something.
                if level and "progress" in entry:
                    if self.name == SERVER:
                        report_progress(**entry["progress"])
                    continue
                self._keep(line)
                if level == "error":
                    self._error = message
                elif level:
                    passed_on = logging.WARNING if level == "warning" else logging.DEBUG
                    log.log(passed_on, "%s: %s", self.name, message)

    def _keep(self, line: bytes) -> None:
        # A full disk is the child's to report.
        with contextlib.suppress(RunError), appending(self.log_file) as file:
            file.write(line.removesuffix(b"\n") + b"\n")
