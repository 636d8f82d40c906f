"""What a process imports, and when."""

import contextlib
import json
import os
import signal
import subprocess
import sys

import pytest

from securesplit import RunError
from securesplit.lab.local import fork_server, launcher


@pytest.mark.parametrize("words", [[], ["run"], ["client"], ["attacker"], ["certs"]])
def test_help_answers_without_importing_torch(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "securesplit", *words, "--help"],
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "Usage: securesplit" in done.stdout
    assert "typer" in imported
    assert not imported & {"torch", "umap", "grpc", "fastapi"}
    assert not imported & {"securesplit.lab", "securesplit.attacks"}


def test_umap_loads_only_at_warm_up_and_leaves_torchs_threads_alone():
    script = """
import sys, torch
from securesplit.defenses import DEFENSES
from securesplit.defenses.securesplit import projection
DEFENSES.find("securesplit")
assert not {"umap", "numba", "sklearn"} & set(sys.modules)
torch.set_num_threads(1)
projection.warm_up("umap", 2, 1000)
assert sys.modules["numba"].config.CACHE_DIR == str(projection.cache_folder())
assert torch.get_num_threads() == 1
"""
    environment = os.environ | {"NUMBA_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=500)


def test_a_score_partners_fork_server_loads_neither_torch_nor_scikit_learn(without_torch):
    script = """
import pkgutil, sys
from securesplit.lab.local import launcher
launcher.preload(names := launcher._PARTY + launcher._SCORES)
assert not {"sklearn", "pandas", "pyarrow"} & set(sys.modules)
assert all(map(pkgutil.resolve_name, names))
import lightgbm
assert lightgbm.compat.SKLEARN_INSTALLED, "a user's own import is whole"
"""
    subprocess.run([sys.executable, "-c", script], env=without_torch, check=True, timeout=200)


PROBE = """
import json, os, sys, numpy, threadpoolctl
from securesplit.lab.local.launcher import raise_threads
raise_threads(os.environ)
threads = {one["num_threads"] for one in threadpoolctl.threadpool_info()}
facts = [os.getcwd(), os.environ["WORD"], os.getsid(0), os.getppid(), *threads]
print(json.dumps([facts, numpy.random.rand()]), file=sys.stderr)
(log := open("left-open", "w")).write("kept")
sys.exit(int(input()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")
def test_a_forked_process_is_the_callers_child_and_shares_no_setting(tmp_path, cold, monkeypatch):
    (tmp_path / "probe.py").write_text(PROBE)
    command = [sys.executable, "-m", fork_server.__name__, "numpy.random", "missing"]
    base, draws = launcher._one_thread() | {"PYTHONPATH": str(tmp_path)}, set()
    with contextlib.closing(fork_server.ForkServer.spawn(command, base)) as server:
        for threads, word, status in ((2, "a" * 300_000, 3), (1, "b", -signal.SIGKILL)):
            (folder := tmp_path / word[0]).mkdir()
            monkeypatch.chdir(folder)
            own = base | {"WORD": word, "OPENBLAS_NUM_THREADS": str(threads)}
            child = launcher.Forked(server, ["python", "-m", "probe"], own)
            with child.stdin, child.stderr:
                facts, draw = json.loads(child.stderr.readline())
                assert facts == [str(folder), word, child.pid, os.getpid(), threads]
                draws.add(draw)
                child.kill() if status < 0 else os.write(child.stdin.fileno(), b"3\n")
                assert child.wait(60) == status
    assert len(draws) == 2 and (tmp_path / "a" / "left-open").read_text() == "kept"
    with pytest.raises(RunError, match="Could not start a process"):
        launcher.Forked(server, ["python", "-m", "probe"], base)
