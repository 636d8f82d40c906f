"""A sweep's results as CSV and Markdown."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from securesplit.core.files import write_atomically
from securesplit.core.predictions import inert
from securesplit.lab.sweep.figures import CONTROL, TITLES, figure
from securesplit.lab.sweep.grid import Cell
from securesplit.lab.sweep.store import Store
from securesplit.lab.sweep.sweep_file import Sweep


@dataclass(frozen=True)
class Run:
    seed: int
    folder: str
    status: str
    figures: dict[str, float | None]


@dataclass(frozen=True)
class Row:
    labels: dict[str, str]
    runs: list[Run]
    published: str

    def spread(self, key: str) -> tuple[float, float | None] | None:
        """The mean over the seeds, and the sample standard deviation if there are several."""
        values = [value for run in self.runs if (value := run.figures[key]) is not None]
        if not values:
            return None
        return statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None

    def count(self, status: str) -> int:
        return sum(run.status == status for run in self.runs)


def row_of(cell: Cell, sweep: Sweep, store: Store) -> Row:
    runs = []
    for index, job in enumerate(cell.jobs):
        both = [job, *cell.controls[index : index + 1]]
        result, *control = results = [store.result(one) for one in both]
        figures = {key: figure(result or {}, key) for key in sweep.figures}
        if control and CONTROL in figures:
            figures[CONTROL] = figure(control[0] or {}, "attack.asr")
        status = "done" if all(results) else "failed" if any(map(store.error, both)) else "waiting"
        runs.append(Run(job.train.seed, store.run_folder(job).name, status, figures))
    published: Any = sweep.published
    for label in cell.labels.values():
        published = published.get(label, "") if isinstance(published, dict) else ""
    return Row(cell.labels, runs, str(published))


def measured(rows: list[Row], keys: Sequence[str]) -> list[str]:
    return [key for key in keys if any(row.spread(key) for row in rows)]


def write_tables(folder: Path, rows: list[Row], keys: Sequence[str]) -> None:
    axes = list(rows[0].labels)
    runs = [
        [*row.labels.values(), run.seed, run.status, run.folder, *map(run.figures.get, keys)]
        for row in rows
        for run in row.runs
    ]
    _write_csv(folder / "runs.csv", [[*axes, "seed", "status", "run", *keys], *runs])
    header = [
        *axes,
        "seeds",
        "failed",
        *(f"{key}.{part}" for key in keys for part in ("mean", "sd")),
    ]
    cells = [
        [*row.labels.values(), row.count("done"), row.count("failed")]
        + [part for key in keys for part in row.spread(key) or (None, None)]
        for row in rows
    ]
    _write_csv(folder / "table.csv", [header, *cells])
    write_atomically(folder / "table.md", markdown(rows, keys).encode())


def _write_csv(path: Path, lines: Iterable[list[Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows(
        [inert(cell) if isinstance(cell, str) else cell for cell in line] for line in lines
    )
    write_atomically(path, text.getvalue().encode())


def markdown(rows: list[Row], keys: Sequence[str]) -> str:
    published = ["Published"] if any(row.published for row in rows) else []
    header = [*rows[0].labels, "Seeds", *(TITLES.get(key, key) for key in keys), *published]
    lines = [[*map(_escaped, header)], ["---"] * len(header)]
    for row in rows:
        notes = [f"{row.count(one)} {one}" for one in ("failed", "waiting") if row.count(one)]
        seeds = ", ".join([str(row.count("done")), *notes])
        texts = [*row.labels.values(), seeds, *(_shown(row, key) for key in keys)]
        lines.append([*map(_escaped, texts + [row.published] * len(published))])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _shown(row: Row, key: str) -> str:
    digits = 0 if key.startswith("seconds") else 3
    parts = [part for part in row.spread(key) or () if part is not None]
    return " ± ".join(re.sub(r"^0\.", ".", f"{part:.{digits}f}") for part in parts)


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))
