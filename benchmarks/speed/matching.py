"""Private id matching between real processes, against the curve operations that it needs."""

import os
import statistics
import time
from pathlib import Path

import psutil
from bench import Bench
from nacl import bindings

from securesplit.client.vertical.catalog import OwnCatalog
from securesplit.core import limits
from securesplit.core.config.loader import load_job
from securesplit.core.crypto.cache import MatchCache
from securesplit.server.parties.id_index import IdIndex
from securesplit.server.records.rows import read_rows

IDS, NEW = 200_000, 2_000
_DEADLINE = 600


def _ids(first: int) -> list[str]:
    return [f"customer-{number:08}" for number in range(first, first + IDS)]


def _bare_seconds() -> float:
    """Both sides map each id to the curve, and between them they multiply four times."""
    rounds = []
    for _ in range(9):
        digests, began = [os.urandom(32) for _ in range(1000)], time.process_time()
        point = bindings.crypto_scalarmult_base(digests[0])
        for digest in digests:
            for _ in range(2):
                bindings.crypto_core_ed25519_from_uniform(digest)
            for _ in range(4):
                bindings.crypto_scalarmult(digest, point)
        rounds.append((time.process_time() - began) / len(digests))
    return IDS * statistics.median(rounds)


def _match(
    bench: Bench, first: int, cache: Path | None, apart: bool = False
) -> tuple[float, float]:
    """Processor and clock seconds, from the handshake until the server has stored the run's rows.
    Half of the ids are shared. `apart` confines each side to a core of its own."""
    ours, theirs, folder = _ids(first), _ids(first + IDS // 2), bench.folder()
    tables = {}
    for name, ids in (("labels", ours), ("bank", theirs)):
        lines = (f"{id_},{row % 2}\n" for row, id_ in enumerate(ids))
        (path := folder / f"{name}.csv").write_text("id,value\n" + "".join(lines))
        tables[name] = {"path": path, "id": "id", "match_cache": cache}
    labels = tables.pop("labels") | {"column": "value"}
    with bench.cluster(load_job({"format": 2, "labels": labels, "parties": tables})) as running:
        cluster, run = running
        cluster.start_all()
        sides = [psutil.Process(one.popen.pid) for one in cluster.processes.values()]

        def clocks_at(name: str, words: str) -> tuple[float, float]:
            log, deadline = run / "logs" / f"{name}.jsonl", time.monotonic() + _DEADLINE
            while not (log.exists() and words in log.read_text()):
                assert time.monotonic() < deadline, f"{name} never logged {words!r}."
                time.sleep(0.02)
            return sum(sum(side.cpu_times()[:2]) for side in sides), time.monotonic()

        began = clocks_at("party-bank", "Ids are matched")
        for core, side in enumerate(sides if apart else ()):
            for thread in side.threads():
                os.sched_setaffinity(thread.id, {core})
        ended = clocks_at("server", "Matched")
        assert set(read_rows(run).ids) == set(ours) & set(theirs)
    return ended[0] - began[0], ended[1] - began[1]


def _reload(first: int, cache: Path) -> tuple[float, float]:
    """A partner lists its ids and a server takes them in, both in this process."""
    ids, index = _ids(first), IdIndex(plain=False)
    began = time.process_time(), time.monotonic()
    catalog = OwnCatalog(ids, 0, MatchCache(cache))
    for offset in range(0, IDS, limits.IDS_A_MESSAGE):
        index.add(catalog.piece(offset, plain=False))
    return time.process_time() - began[0], time.monotonic() - began[1]


def against_the_curve(bench: Bench) -> None:
    def show(what: str, seconds: tuple[float, float], other: float, than: str) -> None:
        processor, clock = seconds
        print(
            f"{what}: {processor:.1f} s of processor, {processor / other:.2f}x {than}; "
            f"{clock:.1f} s on the clock, {processor / clock:.2f} cores busy",
            flush=True,
        )

    bare, cache = _bare_seconds(), bench.folder()
    print(f"{IDS:,} ids a side. The bare curve operations take {bare:.1f} s.")
    show("First run", first := _match(bench, 0, cache), bare, "bare")
    show(f"Second run, {NEW:,} new ids a side", _match(bench, NEW, cache), first[0], "the first")
    show("No cache, a core for each side", _match(bench, 0, None, apart=True), bare, "bare")
    show("First listing", first := _reload(0, cache := bench.folder()), bare, "bare")
    show(f"Reload, {NEW:,} new ids", _reload(NEW, cache), first[0], "the first")
