"""result.json. It is written last: a run that has one is finished."""

import platform
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from pydantic import Field

from securesplit.core.config.job import Job
from securesplit.core.storage.manifests import Manifest
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto.messages import PROTOCOL
from securesplit.server.parties.faults import FaultTracker
from securesplit.server.training.trainer import BaseTrainer


class Result(Manifest, extra="allow"):
    """The fields of every run. A mode, a defense or scoring adds its own."""

    FILE, KIND = RunFolder(Path()).result.name, "result"

    run_id: str
    classes: list[str]
    rows: dict[str, Any]
    statuses: dict[str, int]
    blamed: list[dict[str, Any]]
    detection: dict[str, Any]
    drifting: list[dict[str, Any]] = Field([])
    poor_overlaps: list[dict[str, Any]] = Field([])
    warnings: list[str] = Field([])
    steps: int
    epochs: dict[str, int]
    history: list[dict[str, Any]]
    job: dict[str, Any]
    versions: dict[str, Any]
    faults: dict[str, list[dict[str, Any]]]
    absent: dict[str, str]
    seconds: dict[str, float]


def read_result(run: Path) -> dict[str, Any]:
    return {"format": Result.VERSION, **Result.load(run).model_dump()}


def write_result(
    run: Path,
    job: Job,
    figures: dict[str, Any],
    trainer: BaseTrainer,
    tracker: FaultTracker,
    absent: dict[str, str],
    began: float,
) -> dict[str, Any]:
    """Add what every mode reports to its own `figures`. `began` is on the monotonic clock."""
    training_seconds = sum(trainer.seconds.values())
    packages = {name: version(name) for name in ("securesplit", "torch", "numpy", "grpcio")}
    result = figures | {
        "detection": {
            "dropped": trainer.blocks["rejected"] / max(trainer.blocks["received"], 1),
            "steps_not_assessed": dict(trainer.unassessed),
        },
        "steps": trainer.step,
        "epochs": {"run": len(trainer.history), "kept": trainer.epochs_kept},
        "history": trainer.history,
        "job": job.model_dump(mode="json"),
        "versions": packages | {"python": platform.python_version(), "protocol": PROTOCOL},
        "faults": tracker.faults,
        "absent": absent,
        "seconds": {
            # A resumed run's earlier attempts are known only by their training time.
            "total": max(time.monotonic() - began, training_seconds),
            "train": training_seconds,
            "defense": trainer.seconds["defense"],
        },
    }
    Result.model_validate(result).save(run)
    return read_result(run)
