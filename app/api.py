"""What the `run` and `predict` commands do, from Python."""

import contextlib
import datetime
import itertools
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from securesplit.core.config.loader import load_job
from securesplit.core.config.model_names import from_flag
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.frames import Frame
from securesplit.core.predictions import Predictions
from securesplit.lab.local.predict import predict_locally
from securesplit.lab.local.runner import run_job
from securesplit.summary import print_summary
from securesplit.terminal import showing_logs

StrPath = str | PathLike[str]


def run(
    job: StrPath | Mapping[str, Any],
    out: StrPath | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    in_process: bool = False,
    resume: bool = False,
    quiet: bool = False,
    baselines: bool = False,
) -> dict[str, Any]:
    """Train a job on this machine, and return what it writes to result.json.

    `job` is a job file or its content, and `overrides` sets dotted keys in it. A data frame
    under `data` stands for a `path`. Without `out`, the run gets a new folder under ./runs. `quiet`
    leaves out the progress bars and the summary. `baselines` also trains the models to compare it
    with.
    Raises InputError for bad input, and RunError if training fails.
    """
    checked = load_job(job if isinstance(job, Mapping) else Path(job), overrides or {})
    folder = new_run_folder("run") if out is None else Path(out)
    with contextlib.nullcontext() if quiet else showing_logs(verbose=False):
        result = run_job(checked, folder, in_process, resume, baselines)
    if not quiet:
        print_summary(result, folder)
    return result


def predict(
    run: StrPath, data: Mapping[str, Any], *, models: Mapping[str, str] | None = None
) -> Predictions:
    """A local run's answers for new rows. `data` gives each party's, and under "labels" the label
    holder's, if the model uses columns of its own. Each is a file, a data frame, or a mapping with
    keys such as `database` and `query`. `models` names the sides' own models as "module:function",
    for a run that was trained elsewhere."""
    tables = {name: _located(rows, f"data[{name!r}]") for name, rows in data.items()}
    named = {side: from_flag(name) for side, name in (models or {}).items()}
    classes, rows = predict_locally(Path(run), tables, named)
    return Predictions(rows, classes)


def _located(rows: Any, name: str) -> Path | TableConfig:
    if isinstance(rows, str | PathLike):
        return Path(rows)
    keys = rows if isinstance(rows, Mapping) else {"data": Frame.of(rows, name)}
    if not keys or keys.keys() - TableConfig.LOCATION:
        raise InputError(
            f"{name} must say where the rows are and no more, since they are read as in training. "
            f"Give a file, a data frame, or keys among: {', '.join(sorted(TableConfig.LOCATION))}."
        )
    return TableConfig.parse(keys, name).anchored(Path(), name)


def new_run_folder(kind: str) -> Path:
    stem = f"{kind}-{datetime.date.today()}"
    folders = (Path("runs", f"{stem}-{number}") for number in itertools.count(1))
    return next(folder for folder in folders if not folder.exists())
