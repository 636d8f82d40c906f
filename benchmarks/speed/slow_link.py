"""Training through a proxy that stands for the server's line, which all parties share."""

import asyncio
import contextlib
import statistics
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from bench import Bench, epoch_seconds, ratio, spread
from score_runs import adult, children_seconds

from securesplit.core.config.job import Job
from securesplit.core.config.loader import load_job
from securesplit.core.files import read_json

_PIECE, _PIECES_UNDER_WAY = 65_536, 64
_BACKLOG_SECONDS = 0.01
_EPOCHS = 5


@dataclass
class Line:
    delay: float
    """Each way, as is the rate."""
    bits_a_second: float

    def __post_init__(self) -> None:
        self.up, self.down = _Direction(self), _Direction(self)


class _Direction:
    def __init__(self, line: Line) -> None:
        self._line, self._free_at, self.bytes = line, 0.0, 0

    async def carry(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        under_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_PIECES_UNDER_WAY)

        async def deliver() -> None:
            while (piece := await under_way.get())[1]:
                await asyncio.sleep(piece[0] - time.monotonic())
                writer.write(piece[1])
                await writer.drain()

        with contextlib.closing(writer), contextlib.suppress(ExceptionGroup):
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(deliver())
                while data := await reader.read(_PIECE):
                    now, seconds = time.monotonic(), 8 * len(data) / self._line.bits_a_second
                    self._free_at = max(self._free_at, now) + seconds
                    self.bytes += len(data)
                    await under_way.put((self._free_at + self._line.delay, data))
                    await asyncio.sleep(self._free_at - now - _BACKLOG_SECONDS)
                await under_way.put((0, b""))


@contextlib.contextmanager
def delaying_proxy(address: str, line: Line) -> Iterator[str]:
    host, port = address.split(":")
    up, down, loop = line.up, line.down, asyncio.new_event_loop()

    async def relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            far = await asyncio.open_connection(host, port)
            await asyncio.gather(up.carry(reader, far[1]), down.carry(far[0], writer))

    server = loop.run_until_complete(asyncio.start_server(relay, host, 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"{host}:{server.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(server.close)


def _far_away(bench: Bench, job: Job, line: Line) -> Path:
    with bench.cluster(job) as (cluster, run), delaying_proxy(cluster.address, line) as proxy:
        cluster.routes = dict.fromkeys(job.parties, proxy)
        cluster.start_all()
        cluster.wait()
    return run


def by_bits(bench: Bench) -> None:
    line = Line(0.02, 100e6)
    small = bench.job("digits", {"train.epochs": 4, "train.batch_size": 32})
    near, far = bench.deploy(small), _far_away(bench, small, line)
    # An epoch's requests are its steps and one validation.
    requests = read_json(far / "result.json")["steps"] / 4 + 1
    added = [one - statistics.median(epoch_seconds(near)) for one in epoch_seconds(far)]
    print(f"batch 32: the line adds {spread(added, ' round trips', 1 / requests / 2 / line.delay)}")
    exact = None
    for bits in (32, 16, 8):
        settings = {"train.epochs": _EPOCHS, "train.batch_size": 5000, "train.wire_bits": bits}
        run = _far_away(bench, bench.job("mnist", settings), line)
        seconds, result = epoch_seconds(run), read_json(run / "result.json")
        exact = exact or seconds
        rates = [result["steps"] / _EPOCHS / one for one in seconds]
        print(
            f"batch 5000, {bits} bits: {spread(rates, ' steps a second')}, "
            f"{ratio(exact, seconds)}; accuracy {result['accuracy']:.4f}",
            flush=True,
        )


def for_scores(bench: Bench) -> None:
    """Adult on a line of 20 Mbit/s whose round trip takes 100 ms."""
    tables = adult(bench)
    for matching in ("plain", "private"):
        job, line = load_job(tables | {"matching": matching}), Line(0.05, 20e6)
        began, used = time.monotonic(), children_seconds()
        bench.deploy(job)
        near, used = time.monotonic() - began, children_seconds() - used
        _far_away(bench, job, line)
        far = time.monotonic() - began - near
        print(
            f"{matching} ids: {far:.1f} s against {near:.1f} s on loopback, {far / near:.2f}x; "
            f"{line.down.bytes / 1e6:.1f} MB sent and {line.up.bytes / 1e6:.1f} MB received by "
            f"the server; {used:.1f} s of processor",
            flush=True,
        )
