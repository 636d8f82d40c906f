"""Predictions, and the CSV file that holds them."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from securesplit.core.files import write_atomically

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"-[0-9]+(\.[0-9]+)?")


@dataclass(frozen=True)
class Prediction:
    """The answer for one id. If `status` is "error" there is none, and `error` says why."""

    id: str
    prediction: str
    probabilities: dict[str, float]
    status: str
    parties: tuple[str, ...] = ()
    error: str = ""

    @property
    def probability(self) -> float | None:
        return self.probabilities.get(self.prediction)


def write_predictions(path: Path, classes: Sequence[str], rows: Sequence[Prediction]) -> None:
    """The `error` column is there only if some row has one."""
    text = io.StringIO()
    writer = csv.writer(text)
    errors = any(row.error for row in rows)
    per_class = [f"p_{name}" for name in classes]
    header = ["id", "prediction", "probability", *per_class, "status", "parties", "error"]
    writer.writerow(header if errors else header[:-1])
    for row in rows:
        chances = [row.probability, *map(row.probabilities.get, classes)]
        numbers = ["" if chance is None else f"{chance:.6f}" for chance in chances]
        cells = [row.id, row.prediction, *numbers, row.status, " ".join(row.parties), row.error]
        writer.writerow(map(inert, cells if errors else cells[:-1]))
    write_atomically(path, text.getvalue().encode())


def inert(cell: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    return f"'{cell}" if _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
