"""Predictions, and the CSV file or data frame that holds them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from securesplit.core.extras import optional
from securesplit.core.files import write_atomically
from securesplit.core.frames import arrow

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


class Opinion(NamedTuple):
    prediction: str | float
    probability: float | None
    """That of `prediction`; None for regression."""


@dataclass(frozen=True)
class Prediction:
    """The answer for one id. If `status` is "error" there is none, and `error` says why."""

    id: str
    prediction: str | float
    """The class, or for regression the amount."""
    probabilities: dict[str, float]
    status: str
    parties: tuple[str, ...] = ()
    error: str = ""
    contributions: dict[str, float] = field(default_factory=dict)
    """Of a score model: what each side adds to `baseline`."""
    baseline: float | None = None
    low: float | None = None
    high: float | None = None
    reasons: tuple[str, ...] = ()
    with_suspect: Opinion | None = None
    """For a `suspect` row: the answer from every block, and that without the suspect ones."""
    without_suspect: Opinion | None = None
    model: str = field(default="", compare=False)
    """From a server: the name of the model that answered."""

    @property
    def probability(self) -> float | None:
        return self.probabilities.get(str(self.prediction))


class Predictions(list[Prediction]):
    """A list that also gives the columns of predictions.csv as a data frame, unrounded."""

    def __init__(self, rows: Iterable[Prediction] = (), classes: Sequence[str] = ()) -> None:
        super().__init__(rows)
        self._classes = classes

    def to_arrow(self) -> Any:
        columns = _columns(self._classes, self, lambda chance: chance)
        cells = {name: [*map(value, self)] for name, value in columns.items()}
        if not self._classes:
            cells["prediction"] = [None if row.error else row.prediction for row in self]
        return arrow().table(cells)

    def to_pandas(self) -> Any:
        optional("pandas", "frames", "to_pandas")
        return self.to_arrow().to_pandas()

    def to_polars(self) -> Any:
        return optional("polars", "frames", "to_polars").from_arrow(self.to_arrow())


def write_predictions(path: Path, classes: Sequence[str], rows: Sequence[Prediction]) -> None:
    columns = _columns(classes, rows, _rounded)
    writer = csv.writer(text := io.StringIO())
    writer.writerow(columns)
    writer.writerows([_cell(value(row)) for value in columns.values()] for row in rows)
    write_atomically(path, text.getvalue().encode())


def _columns(
    classes: Sequence[str], rows: Sequence[Prediction], chance: Callable[[float | None], object]
) -> dict[str, Callable[[Prediction], object]]:
    """A column after `parties` is there only if some row has a value for it."""

    def class_chance(name: str, row: Prediction) -> object:
        return chance(row.probabilities.get(name))

    sides = list(dict.fromkeys(side for row in rows for side in row.contributions))
    columns: dict[str, Callable[[Prediction], object]] = {
        "id": lambda row: row.id,
        "prediction": lambda row: row.prediction,
    }
    if classes:
        columns["probability"] = lambda row: chance(row.probability)
    columns |= {f"p_{name}": partial(class_chance, name) for name in classes}
    columns |= {"status": lambda row: row.status, "parties": lambda row: " ".join(row.parties)}
    columns |= {f"contribution_{side}": partial(_contribution, side) for side in sides}
    if any(row.low is not None for row in rows):
        shown = chance if classes else lambda value: value
        columns |= {"low": lambda row: shown(row.low), "high": lambda row: shown(row.high)}
    if sides:
        columns["reasons"] = lambda row: "; ".join(row.reasons)
        columns["baseline"] = lambda row: row.baseline
    if any(row.with_suspect for row in rows):
        for which in ("with_suspect", "without_suspect"):
            for part in Opinion._fields if classes else Opinion._fields[:1]:
                columns[f"{part}_{which}"] = partial(_opinion, which, part)
    if any(row.error for row in rows):
        columns["error"] = lambda row: row.error
    if any(row.model for row in rows):
        columns["model"] = lambda row: row.model
    return columns


def _rounded(chance: float | None) -> object:
    return None if chance is None else f"{chance:.6f}"


def _contribution(side: str, row: Prediction) -> object:
    return row.contributions.get(side)


def _opinion(which: str, part: str, row: Prediction) -> object:
    return getattr(getattr(row, which), part, None)


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value + 0:.9g}"
    return "" if value is None else inert(str(value))


def respelt(rows: Sequence[Prediction], ids: Iterable[str]) -> list[Prediction]:
    """With the ids as they were given, in place of the normalised ones."""
    return [replace(row, id=id_) for row, id_ in zip(rows, ids, strict=True)]


def as_given(cell: str) -> str:
    """Undoes `inert`."""
    return cell[1:] if cell.startswith("'") and inert(cell[1:]) == cell else cell


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
