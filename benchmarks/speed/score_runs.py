"""Jobs for score models, and what a run of one takes, stage by stage."""

import contextlib
import logging
import re
import resource
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import psutil
from bench import Bench

from securesplit.core import progress
from securesplit.core.config.loader import load_job
from securesplit.core.files import read_json
from securesplit.lab.local.process import SERVER

sys.path.append(str(Path(__file__).parents[1]))
from scores import write_parties

SEED = 21
_COMMON = {"train": {"seed": SEED}, "recovery": {"connect_seconds": 3600}}
_POLL_SECONDS = 0.05


def adult(bench: Bench) -> dict[str, Any]:
    return write_parties(bench.data, "adult", bench.folder()) | _COMMON


def generated(bench: Bench, rows: int, parties: int, columns: int) -> dict[str, Any]:
    """Parquet files of 32-bit numbers, uniform from -1 to 1, with ids in no order. The label's
    log-odds take a slope, a bend, a step and a product from each party's first columns, and
    smaller slopes from the next five."""

    def x(party: int, column: int) -> str:
        return f"((hash(range * 1000 + {party * columns + column}) >> 40) / 2 ^ 23 - 1)::FLOAT"

    def part(p: int) -> str:
        slopes = " + ".join(f"{x(p, n)} / {n - 3}" for n in range(5, 10))
        curves = f"2 * abs({x(p, 1)}) - 1 + sign({x(p, 2)} - 0.5) / 2 + {x(p, 3)} * {x(p, 4)}"
        return f"{x(p, 0)} + {curves} + {slopes}"

    odds = f"({' + '.join(map(part, range(parties)))}) * 2 / sqrt({parties})"
    files = {"labels": [f"({x(parties, 0)} + 1) / 2 < 1 / (1 + exp(-{odds})) AS y"]}
    files |= {f"p{p}": [f"{x(p, n)} AS x{p}_{n}" for n in range(columns)] for p in range(parties)}
    folder, sides = bench.folder(), {}
    for side, cells in files.items():
        sides[side] = {"path": folder / f"{side}.parquet", "id": "id"}
        people = f"SELECT 'c' || range * 2654435761 % 4294967296 AS id, {', '.join(cells)}"
        duckdb.sql(f"{people} FROM range({rows})").write_parquet(str(sides[side]["path"]))
    labels = sides.pop("labels") | {"column": "y"}
    return {"format": 2, "labels": labels, "parties": sides, "matching": "plain"} | _COMMON


def children_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


@contextlib.contextmanager
def _around_training(look: Callable[[], Any]) -> Iterator[list[Any]]:
    """What `look` gives before the labels go out, and after the trained model's checkpoint."""
    seen = []

    def note(record: Any) -> bool:
        if record.progress["task"] == "Training":
            seen.append(look())
        return False

    progress.log.setLevel(logging.INFO)
    progress.log.addFilter(note)
    try:
        yield seen
    finally:
        progress.log.removeFilter(note)
        progress.log.setLevel(logging.NOTSET)


@dataclass(frozen=True)
class Cost:
    clock: float
    whole: float
    """Seconds of processor in all processes, as are the next two."""
    training: float
    after: float
    server: float
    """Its part of `whole`."""
    peaks: dict[str, int]
    """Each process's most memory, in bytes."""
    auc: float

    def __str__(self) -> str:
        before = self.whole - self.training - self.after
        return (
            f"{self.whole:.1f} s of processor ({before:.1f} before training, "
            f"{self.training:.1f} in it, {self.after:.1f} after; the server's {self.server:.1f}), "
            f"{self.clock:.1f} s on the clock; AUC {self.auc:.4f}"
        )


def deployed(bench: Bench, job: dict[str, Any]) -> Cost:
    """A whole run as real processes under mutual TLS."""
    began, used, seconds, peaks = time.monotonic(), children_seconds(), {}, {}

    def spent(name: str) -> float:
        return sum(psutil.Process(cluster.processes[name].popen.pid).cpu_times()[:2])

    def watch(name: str) -> None:
        status = Path(f"/proc/{cluster.processes[name].popen.pid}/status")
        with contextlib.suppress(OSError, psutil.Error):
            while found := re.search(r"VmHWM:\s*(\d+)", status.read_text()):
                peaks[name], seconds[name] = 1024 * int(found[1]), spent(name)
                time.sleep(_POLL_SECONDS)

    with (
        bench.cluster(load_job(job)) as (cluster, run),
        _around_training(lambda: sum(map(spent, cluster.processes))) as seen,
    ):
        cluster.cores = 1
        cluster.start_all()
        for name in cluster.processes:
            threading.Thread(target=watch, args=[name], daemon=True).start()
        cluster.wait()
    whole, after = children_seconds() - used, sum(seconds.values()) - seen[-1]
    stages = (whole, seen[-1] - seen[0], after, seconds[SERVER])
    return Cost(time.monotonic() - began, *stages, peaks, read_json(run / "result.json")["auc"])
