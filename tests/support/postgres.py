"""A real PostgreSQL on loopback, which a test can stop and freeze."""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import psutil
import psycopg
import pytest

from support import free_address, wait_until

OWNER = "owner"


class Postgres:
    def __init__(self, programs, home, password):
        self._programs, self._data, self._password = programs, home / "data", password
        self.port, self.log = free_address().rpartition(":")[2], home / "log"
        # It refuses to run as root.
        self._as = {"cwd": home, "user": None if os.geteuid() else "nobody"}
        (secret := home / "password").write_text(password)
        for path in (home, secret) if self._as["user"] else ():
            shutil.chown(path, "nobody")
        subprocess.run(
            [
                *(programs / "initdb", self._data, f"--username={OWNER}", f"--pwfile={secret}"),
                *("--auth=scram-sha-256", "--encoding=UTF8", "--no-locale", "--no-sync"),
            ],
            check=True,
            stdout=subprocess.DEVNULL,
            timeout=120,
            **self._as,
        )

    def start(self):
        settings = [f"--port={self.port}", "--listen_addresses=127.0.0.1", "--fsync=off"]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [self._programs / "postgres", "-D", self._data, "-k", "", *settings],
                stderr=log,
                **self._as,
            )
        wait_until(self._answers)

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        with contextlib.suppress(psycopg.OperationalError), self.connect("postgres"):
            return True

    def connect(self, name):
        address = f"postgresql://{OWNER}@127.0.0.1:{self.port}/{name}"
        return psycopg.connect(address, password=self._password, autocommit=True)

    def stop(self):
        self._process.send_signal(signal.SIGINT)
        self._process.wait(60)

    @contextlib.contextmanager
    def frozen(self):
        (parent := psutil.Process(self._process.pid)).suspend()
        wait_until(lambda: parent.status() == psutil.STATUS_STOPPED)
        family = [parent, *parent.children()]
        try:
            _send(family, signal.SIGSTOP)
            yield
        finally:
            _send(family, signal.SIGCONT)


def _send(processes, number):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)


@contextlib.contextmanager
def running(password):
    debians = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    if not (initdb := shutil.which("initdb") or (debians and debians[-1])):
        pytest.skip("PostgreSQL is not installed")
    # Not among pytest's folders, which no other user may enter.
    with tempfile.TemporaryDirectory(prefix="postgres-") as home:
        server = Postgres(Path(initdb).resolve().parent, Path(home), password)
        try:
            server.start()
            yield server
        finally:
            server.stop()
