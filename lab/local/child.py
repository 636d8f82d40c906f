"""Runs a `securesplit` command that ends when its launcher does, however that ends."""

import os
import runpy
import signal
import sys
import threading
import time

from securesplit.lab.local.launcher import raise_threads

_SAVE_SECONDS = 5
_GRACE_SECONDS = 10


def _follow_launcher() -> None:
    # The launcher holds the other end of standard input, and never writes to it.
    os.read(0, 1)
    if sys.argv[1] != "server":
        # The server needs the parties in order to save, and then sends them home itself.
        time.sleep(_SAVE_SECONDS)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(_GRACE_SECONDS)
    os._exit(1)


if __name__ == "__main__":
    raise_threads(os.environ)
    threading.Thread(target=_follow_launcher, daemon=True).start()
    runpy.run_module("securesplit", run_name="__main__")
