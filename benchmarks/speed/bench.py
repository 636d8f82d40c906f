"""What the speed benchmarks share: the data, real deployments, and medians with their spread."""

import contextlib
import functools
import statistics
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from securesplit.core.config.job import Job
from securesplit.core.config.loader import load_job
from securesplit.core.files import read_json
from securesplit.lab.datasets.partition import write_party_files
from securesplit.lab.local.cluster import Cluster

MNIST_TRAIN_ROWS = 54_000
# For figures that leave the matching of ids out, so that their runs need not wait for it.
PLAIN = {"matching": "plain"}
# A shared machine's speed drifts, so runs that are compared take so many turns each.
TURNS = 3


@dataclass(frozen=True)
class Bench:
    data: Path
    scratch: Path
    flower: Path | None

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def job(self, dataset: str, settings: dict[str, Any]) -> Job:
        """The default model on four parties' files, with no defense unless one is set."""
        files = self._files(dataset).model_dump(mode="json", exclude_defaults=True)
        return load_job(files, {"defenses": [], "device": "cpu"} | settings)

    @functools.cache  # noqa: B019
    def _files(self, dataset: str) -> Job:
        job = load_job({"dataset": {"name": dataset, "root": self.data}})
        return write_party_files(job, self.folder())

    @contextlib.contextmanager
    def cluster(self, job: Job) -> Iterator[tuple[Cluster, Path]]:
        run = self.folder()
        with Cluster(job, run, self.folder(), None) as cluster:
            yield cluster, run

    def deploy(self, job: Job) -> Path:
        """Train as real processes under mutual TLS, and return the run's folder."""
        with self.cluster(job) as (cluster, run):
            cluster.start_all()
            cluster.wait()
        return run


def epoch_seconds(run: Path) -> list[float]:
    """On the clock, with validation, the audit log and checkpoints. The first is the warm-up."""
    return read_json(run / "progress.json")["chronicle"]["epoch_seconds"][1:]


def spread(values: Sequence[float], unit: str = "", scale: float = 1) -> str:
    middle, low, high = (scale * pick(values) for pick in (statistics.median, min, max))
    return f"{middle:.3g}{unit} ({low:.3g} to {high:.3g})"


def ratio(these: Sequence[float], those: Sequence[float]) -> str:
    """Of measurements that pair up, such as the same epoch of two runs."""
    return spread([this / that for this, that in zip(these, those, strict=True)], "x")
