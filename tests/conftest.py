import gc
import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings
from support import ROOT, background

# Processes of one test share few cores, and equal weights need equal thread counts.
for variable in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"):
    os.environ.setdefault(variable, "1")

# A shell starts a background job with Ctrl-C ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    # The imports made a million objects, which every full collection would search for cycles.
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _no_record_in_the_users_home(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(scope="session")
def credit_table():
    data = Path(os.environ.get("SECURESPLIT_TEST_DATA", ROOT / "data"))
    if not (data / "credit-default.csv.gz").exists():
        pytest.skip("SECURESPLIT_TEST_DATA does not name a folder with credit-default.csv.gz")
    return data / "credit-default.csv.gz"


@pytest.fixture
def cold(monkeypatch):
    """For a test about how a process starts: none is forked. See support/fork_server.py."""
    monkeypatch.setenv("SECURESPLIT_TEST_COLD", "1")


@pytest.fixture
def without_torch(tmp_path_factory):
    """The environment for a fresh process that ends, with a traceback, if it imports PyTorch."""
    folder = tmp_path_factory.mktemp("no-torch")
    (folder / "torch.py").write_text("import os, traceback\ntraceback.print_stack()\nos._exit(9)\n")
    return os.environ | {"PYTHONPATH": str(folder), "SECURESPLIT_TEST_COLD": "1"}


@pytest.fixture
def start(tmp_path):
    with background(tmp_path) as starter:
        yield starter
