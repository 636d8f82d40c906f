"""What Quorum adds to training and serving, and how the server's time grows with the parties."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from bench import PLAIN, TURNS, Bench, epoch_seconds, ratio, spread

import securesplit
from securesplit.core.config.job import Job
from securesplit.core.config.loader import load_job
from securesplit.core.files import read_json
from securesplit.lab.datasets.partition import write_party_files
from securesplit.lab.local.cluster import Cluster
from securesplit.lab.local.in_process import train_in_process
from securesplit.lab.local.process import Process
from securesplit.server.model import ServerModel
from securesplit.server.parties.link import MemoryLink
from securesplit.server.records.rows import load_test_batch
from securesplit.server.vertical.network_trainer import NetworkTrainer

EPOCHS = {5000: 8, 500: 4}
_PATIENCE_SECONDS = 120
# What format 2 would choose for a `dataset`, and not for the files that stand for it here.
_AS_A_BENCHMARK = {
    "labels.task": "classification",
    "privacy.label_epsilon": None,
    "train.stratify": True,
}


def in_training_and_serving(bench: Bench) -> None:
    for size, epochs in EPOCHS.items():
        settings = {"train.epochs": epochs, "train.batch_size": size} | PLAIN | _AS_A_BENCHMARK
        # Without a defense, a step is the same in both formats.
        chains = [(2, []), (1, ["quorum"]), (2, ["quorum"])]
        jobs = [bench.job("mnist", settings | {"format": n, "defenses": c}) for n, c in chains]
        epoch, whole = [[] for _ in jobs], [[] for _ in jobs]
        for _ in range(TURNS):
            runs = [bench.deploy(job) for job in jobs]
            for number, run in enumerate(runs):
                epoch[number] += epoch_seconds(run)
                whole[number].append(read_json(run / "result.json")["seconds"]["train"])
        bare, *guarded = epoch
        print(f"batch {size}: an epoch {spread(bare, ' s')}")
        for form, seconds in enumerate(guarded, 1):
            print(
                f"  with Quorum in format {form} {spread(seconds, ' s')}, {ratio(seconds, bare)}; "
                f"all {epochs} with calibration {ratio(whole[form], whole[0])}",
                flush=True,
            )
    _serving(bench, jobs[::2], runs[::2])


class _Serving(Process):
    def __init__(self, name: str, arguments: list[str], *rest: Any) -> None:
        super().__init__(name, ["--serve" if a == "--resume" else a for a in arguments], *rest)


def _serving(bench: Bench, jobs: list[Job], runs: list[Path]) -> None:
    with contextlib.ExitStack() as cleanup:
        callers = []
        for job, run in zip(jobs, runs, strict=True):
            cluster = cleanup.enter_context(Cluster(job, run, scratch := bench.folder(), None))
            cluster.process_type = _Serving
            cluster.start_all()
            caller = securesplit.Client(cluster.address, identity=scratch / "certificates/caller")
            callers.append(cleanup.enter_context(caller))
            _await_parties(run, len(job.parties))
        for count in (1, 400):
            seconds: tuple[list[float], list[float]] = ([], [])
            for first in range(60_000, 60_000 + 6 * count, count):
                ids = [str(number) for number in range(first, first + count)]
                for caller, its in zip(callers, seconds, strict=True):
                    its.append(_timed(lambda: caller.predict(ids), 20))  # noqa: B023
            bare, guarded = (its[1:] for its in seconds)
            print(
                f"a served call for {count}: {spread(bare, ' ms', 1000)}, with Quorum "
                f"{spread(guarded, ' ms', 1000)}, {ratio(guarded, bare)}",
                flush=True,
            )


def _await_parties(run: Path, count: int) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (run / "logs" / "server.jsonl").read_text().count("is serving") < count:
        assert time.monotonic() < deadline, "the parties did not come to serve"
        time.sleep(0.2)


def _timed(work: Callable[[], Any], repeats: int, clock: Any = time.perf_counter) -> float:
    began = clock()
    for _ in range(repeats):
        work()
    return (clock() - began) / repeats


def by_parties(bench: Bench) -> None:
    """In one process and thread, with the parties' own processor time taken off."""
    threads, first = torch.get_num_threads(), None
    torch.set_num_threads(1)
    for parties in (4, 8, 16, 32):
        job = load_job(
            {
                "dataset": {"name": "mnist", "root": bench.data, "parties": parties},
                "model": {"bottom": []},
                "train": {"epochs": 3, "batch_size": 500, "validation_fraction": 0.6},
                "defenses": ["quorum"],
                "device": "cpu",
            }
        )
        run = bench.folder()
        steps = _server_seconds(write_party_files(job, bench.folder()), run)
        model, rows = ServerModel.load(run), load_test_batch(run).take(slice(500))
        calls = [_timed(lambda: model.answer(rows), 5, time.process_time) for _ in range(6)][1:]  # noqa: B023
        first = first or (steps, calls)
        print(
            f"{parties} parties: a step {spread(steps, ' ms', 1000)}, {ratio(steps, first[0])}; "
            f"500 statuses {spread(calls, ' ms', 1000)}, {ratio(calls, first[1])}",
            flush=True,
        )
    torch.set_num_threads(threads)


def _server_seconds(job: Job, run: Path) -> list[float]:
    """A step's mean for each run of 24 after the first epoch, so that each holds a refit."""
    seconds: list[float] = []
    take_step, ask = NetworkTrainer.take_step, MemoryLink.ask

    def timed_step(trainer: NetworkTrainer) -> dict[str, str]:
        seconds.append(-time.process_time())
        with patch.object(MemoryLink, "ask", untimed_ask):
            excluded = take_step(trainer)
        seconds[-1] += time.process_time()
        return excluded

    def untimed_ask(*given: Any) -> Any:
        seconds[-1] += time.process_time()
        answer = ask(*given)
        seconds[-1] -= time.process_time()
        return answer

    with patch.object(NetworkTrainer, "take_step", timed_step):
        train_in_process(job, run, {})
    return torch.tensor(seconds[len(seconds) // 3 :]).view(-1, 24).mean(1).tolist()
