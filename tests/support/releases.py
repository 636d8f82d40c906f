"""A release's code, ready to be imported by a child process."""

import os
import subprocess
import sys
import tarfile

from support import ROOT


def archive_of(commit):
    return ROOT / "tests" / "fixtures" / "releases" / f"{commit}.tar.xz"


def unpacked(commit, folder):
    """The environment in which a child process imports the release as `securesplit`."""
    package = folder / "securesplit"
    with tarfile.open(archive_of(commit)) as source:
        source.extractall(package, filter="data")
    for path in (package / "app").iterdir():
        path.rename(package / path.name)
    environment = os.environ | {"PYTHONPATH": str(folder)}
    where = [sys.executable, "-c", "import securesplit; print(securesplit.__file__)"]
    assert subprocess.check_output(where, env=environment, text=True).startswith(str(package))
    return environment
