"""Small runs and the demo beside the first release, the filter's cache, and a partner's memory."""

import compileall
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

import psutil
import yaml
from bench import Bench, ratio, spread

import securesplit

# Each process starts as a user's would.
os.environ.setdefault("SECURESPLIT_TEST_COLD", "1")
sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support import background, free_address, write_lender
from support.releases import unpacked

RELEASE, ROWS, SEED = "ab10618", 600, 21
_WARM_UP = """
import time
from securesplit.defenses.{}projection import warm_up
began = time.perf_counter()
warm_up("umap", 2, 5000)
print(time.perf_counter() - began)
"""
Variables = dict[str, str]


def against_the_release(bench: Bench) -> None:
    # An installation has its bytecode, so both sides get theirs.
    now = os.environ | {"NUMBA_CACHE_DIR": str(bench.folder()), "PYTHONDONTWRITEBYTECODE": ""}
    then = now | {"PYTHONPATH": unpacked(RELEASE, bench.folder())["PYTHONPATH"]}
    compileall.compile_dir(then["PYTHONPATH"], quiet=1)
    network, default, scores = _jobs(bench.folder())

    def compare(repeats: int, released: tuple[object, ...], **ours: tuple[object, ...]) -> None:
        sides = [(then, released), *((now, words) for words in ours.values())]
        rounds = [[_timed(*side, bench.folder()) for side in sides] for _ in range(repeats)]
        (clock, used), *others = ([*zip(*side, strict=True)] for side in zip(*rounds, strict=True))
        print(f"{released[0]} in {RELEASE}: {spread(clock, ' s')}")
        for name, (our_clock, our_used) in zip(ours, others, strict=True):
            print(
                f"  {name} now: {spread(our_clock, ' s')}, {ratio(our_clock, clock)}; "
                f"processor time {ratio(our_used, used)}",
                flush=True,
            )

    # It also has the system read every library once.
    _timed(now, ("run", scores), bench.folder())
    compare(5, ("run", network), network=("run", network), scores=("run", scores))
    compare(3, ("run", default), default=("run", default))
    cold, warm = (float(_python(now, "-c", _WARM_UP.format("securesplit."))) for _ in range(2))
    print(f"the filter's warm-up: first {cold:.3g} s, second {warm:.3g} s, {warm / cold:.2g}x")
    _python(then, "-c", _WARM_UP.format(""))
    compare(1, ("demo",), demo=("demo",))
    _idle_partner(scores, bench.folder())


def _jobs(folder: Path) -> tuple[Path, Path, Path]:
    """A small network for eight epochs, and then the defaults of each format on the same tables."""
    written = yaml.safe_load((small := write_lender(folder, ROWS)).read_text())
    tables = {key: written[key] for key in ("labels", "parties")}
    # With one seed, both sides stop after the same number of steps.
    train = {"seed": SEED}
    for number in (1, 2):
        (folder / f"{number}.yaml").write_text(
            json.dumps(tables | {"format": number, "train": train})
        )
    return small, folder / "1.yaml", folder / "2.yaml"


def _python(variables: Variables, *arguments: object) -> bytes:
    command = [sys.executable, "-P", *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, timeout=600, check=False)
    if done.returncode:
        raise SystemExit(done.stderr.decode())
    return done.stdout


def _timed(variables: Variables, words: tuple[object, ...], out: Path) -> tuple[float, float]:
    """Seconds on the clock, and those of the processor for all of the command's processes."""
    began, before = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _python(variables, "-m", "securesplit", *words, "--out", out)
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def _idle_partner(job: Path, folder: Path) -> None:
    def megabytes(process: subprocess.Popen[bytes]) -> str:
        return f"{psutil.Process(process.pid).memory_info().rss / 1e6:.0f} MB"

    address = free_address()
    with background(folder) as start:

        def side(name: str, *words: object) -> subprocess.Popen[bytes]:
            if name == "server":
                place = (name, job, "--listen", address)
            else:
                table = ("--data", job.with_name(f"{name}.csv"), "--id", "customer")
                place = ("client", "--name", name, "--server", address, *table)
            return start(*place, "--insecure", "--out", folder / name, *words)

        (telco := side("telco")).wait_for("Waiting for the server")
        waiting = megabytes(telco)
        for process in (side("server"), side("bank"), telco):
            process.finish()
        server, _, telco = (side(name, "--serve") for name in ("server", "bank", "telco"))
        server.wait_for("is serving", 2)
        with securesplit.Client(address, insecure=True) as caller:
            caller.predict([f"c{number:04}" for number in range(ROWS)])
        print(f"an idle score partner: {waiting} before training, {megabytes(telco)} serving")
