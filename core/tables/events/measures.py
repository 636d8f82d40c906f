"""What is worked out from an id's events: each measure's name, and its SQL.

The SQL aggregates rows that have an `age` in days, a `value`, and a `place` that rises with time.
Users' names and values stay out of it.
"""

from collections.abc import Iterator, Sequence
from typing import Literal

from securesplit.core.options import Options

# A measure's name is that of its column, then this, then what was worked out.
SEPARATOR = ", "
LAST = "last"
_TREND_DAYS = 30

Measures = Iterator[tuple[str, str]]


class PlannedColumn(Options):
    name: str
    kind: Literal["number", "category"]
    spelling: str | None = None
    counted: list[str] = []  # noqa: RUF012
    """The categories whose events are counted. Their `value` is their place here."""


class Plan(Options):
    """What training has settled. It is stored with the model, so a measure is never renamed."""

    format: Literal[1] = 1
    time: str
    windows: tuple[int, ...]
    columns: list[PlannedColumn]
    kept: list[str] | None = None
    """The measures that varied, and differed from those before them. None for all."""


def is_measure_of(name: str, column: str) -> bool:
    return name.startswith(column + SEPARATOR)


def of_times(windows: Sequence[int]) -> Measures:
    yield "days since the last", "min(age)"
    yield "days since the first", "max(age)"
    for span, within in _spans(windows):
        yield f"count {span}", f"count(*) {within}"
    for days in windows:
        change = f"count_if(age < {days}) - count_if(age >= {days} AND age < {2 * days})"
        yield f"change in the count over {_days(days)}", change


def of_column(column: PlannedColumn, windows: Sequence[int]) -> Measures:
    yield LAST, "arg_max(value, place)"
    for span, within in _spans(windows):
        if column.kind == "category":
            yield f"distinct values {span}", f"count(DISTINCT value) {within}"
            for code, category in enumerate(column.counted):
                count = f"count(CASE WHEN value = {code} THEN 1 END) {within}"
                yield f'count of "{category}" {span}', count
            continue
        yield f"sum {span}", f"coalesce(sum(value) {within}, 0)"
        yield f"mean {span}", f"avg(value) {within}"
        yield f"lowest {span}", f"min(value) {within}"
        yield f"highest {span}", f"max(value) {within}"
        yield f"trend {span}", f"regr_slope(value, -age) {within} * {_TREND_DAYS}"


def _spans(windows: Sequence[int]) -> Iterator[tuple[str, str]]:
    for days in windows:
        yield f"over {_days(days)}", f"FILTER (age < {days})"
    yield "over all time", ""


def _days(days: int) -> str:
    return "1 day" if days == 1 else f"{days} days"
