"""What a table's columns were like in training, and where a new file plainly differs."""

from collections.abc import Iterator
from statistics import NormalDist
from typing import Any, Self

import numpy as np
import scipy
from numpy.typing import NDArray
from pydantic import BaseModel

from securesplit.core.inputs.tabular import MAX_CATEGORIES, RawColumn, spellings_for
from securesplit.core.inputs.text import TextColumn
from securesplit.core.reloading import Problems
from securesplit.core.tables.categories import match_categories
from securesplit.core.tables.columns import Columns
from securesplit.core.tables.table import Table

# A difference counts only if so many rows show it, and chance is this unlikely to have made it.
_LEAST_ROWS, _CHANCE = 20, 1e-6
_MORE_MISSING, _MORE_UNKNOWN, _OUT_OF_RANGE, _TIMES = 0.2, 0.25, 0.1, 9

_Column = RawColumn | TextColumn


class ColumnProfile(BaseModel):
    """Shares are of all rows. What is None is not known."""

    missing: float | None
    commonest: float | None
    unknown: float | None = None
    size: float | None = None
    """The median size of the numbers that are not 0."""


class Profile(BaseModel):
    """Ranges and categories are in the preprocessing."""

    rows: int | None
    columns: dict[str, ColumnProfile]

    @classmethod
    def of(cls, table: Table, preprocessing: dict[str, Any], trained: NDArray[Any]) -> Self:
        """`trained` are the rows that the preprocessing was fitted on."""
        unseen = np.ones(len(table.ids), np.bool_)
        unseen[trained] = False
        columns = {}
        for column, values in read_columns(table, preprocessing):
            columns[column.name] = one = _measured(column, values)
            if one.unknown is not None:
                enough = unseen.sum() >= _LEAST_ROWS
                one.unknown = float((values[unseen] < 0).mean()) if enough else None
        return cls(rows=len(table.ids), columns=columns)

    @classmethod
    def implied(cls, preprocessing: dict[str, Any]) -> Self:
        """What the preprocessing alone tells, for a model that has no profile."""
        return cls(rows=None, columns={one.name: _implied(one) for one in _columns(preprocessing)})

    def problems(self, table: Table, preprocessing: dict[str, Any]) -> Problems:
        found: Problems = {}
        if len(table.ids) >= _LEAST_ROWS:
            for column, values in read_columns(table, preprocessing):
                if problem := _problem(column, values, self.columns[column.name]):
                    found.setdefault(problem, []).append(column.name)
        return found


def _columns(preprocessing: dict[str, Any]) -> list[_Column]:
    return [
        TextColumn(**column) if column["kind"] == "text" else RawColumn.model_construct(**column)
        for column in preprocessing["columns"]
    ]


def read_columns(
    table: Table, preprocessing: dict[str, Any]
) -> Iterator[tuple[_Column, NDArray[np.float64]]]:
    """NaN is no value. A known category is its number, and an unknown one is below 0."""
    given = table.options.missing
    reader = Columns(table, preprocessing["missing"] if given is None else given)
    columns = {table.find(one.name, "Add it"): one for one in _columns(preprocessing)}
    spellings = spellings_for(reader, columns)
    for name, column in columns.items():
        if isinstance(column, TextColumn):
            yield column, column.as_categories(table, name)
        elif column.kind == "category":
            found, codes = reader.categories(name)
            slots = np.array(match_categories(found, column.categories), np.float64)
            slots = np.where(slots < 0, -1 - np.arange(len(found)), slots)
            yield column, np.where([word == "" for word in found], np.nan, slots)[codes]
        else:
            yield column, reader.quantities(name, column.kind, spellings[name])


def _measured(column: _Column, values: NDArray[np.float64]) -> ColumnProfile:
    filled = values[~np.isnan(values)]
    counts, sizes = np.unique(filled, return_counts=True)[1], np.abs(filled[filled != 0])
    sized = column.kind == "number" and len(sizes) >= _LEAST_ROWS / 2
    named = isinstance(column, TextColumn) or column.categories
    return ColumnProfile(
        missing=1 - len(filled) / len(values),
        commonest=float(counts.max(initial=0) / max(len(filled), 1)),
        unknown=float((filled < 0).sum() / len(values)) if named else None,
        size=min(float(np.median(sizes)), 1e300) if sized else None,
    )


def _implied(column: _Column) -> ColumnProfile:
    if isinstance(column, TextColumn):
        return ColumnProfile(missing=None, commonest=None)
    gaps = column.marks_missing or "" in column.categories
    profile = ColumnProfile(missing=None if gaps else 0, commonest=None)
    if 0 < len(column.categories) < MAX_CATEGORIES:
        profile.unknown = 0.25  # It may have left rare ones out.
    if len(column.knots) > 1:
        # A knot's score is that of its middle rank, so a common value lies far from the next.
        ranks, knots = np.array([*map(NormalDist().cdf, column.scores)]), np.array(column.knots)
        shares = np.diff([0, *(ranks[1:] + ranks[:-1]) / 2, 1])
        profile.commonest = min(float(max(2 * shares.max() - 0.5, shares.max())), 1)
        sizes, shares = np.abs(knots[knots != 0]), shares[knots != 0]
        if column.kind == "number":
            below = shares[sizes.argsort()].cumsum()
            profile.size = float(np.sort(sizes)[below.searchsorted(below[-1] / 2)])
    return profile


def _problem(column: _Column, values: NDArray[np.float64], then: ColumnProfile) -> str | None:
    now, filled = _measured(column, values), values[~np.isnan(values)]

    def above(share: float | None, limit: float) -> bool:
        count = round((share or 0) * len(values))
        return limit < 1 and scipy.special.bdtrc(count - 1, len(values), limit) < _CHANCE

    if not len(filled):
        usual = 0.9 if then.missing is None else then.missing
        return "no values" if above(1, usual) else None
    if then.missing is not None and above(now.missing, then.missing + _MORE_MISSING):
        return "far more missing values"
    # A file of one day's rows is ordinary.
    if now.commonest == 1 and column.kind != "date":
        usual = 0.9 if then.commonest is None else then.commonest
        if len(filled) >= _LEAST_ROWS and usual ** len(filled) < _CHANCE:
            return "a single value"
    if isinstance(column, TextColumn) or column.categories:
        usual = 0.7 if then.unknown is None else then.unknown
        what = "words" if column.kind == "text" else "categories"
        return f"many unknown {what}" if above(now.unknown, usual + _MORE_UNKNOWN) else None
    if now.size and then.size and not 1 / _TIMES < now.size / then.size < _TIMES:
        return f"far {'larger' if now.size > then.size else 'smaller'} numbers"
    if column.knots:
        low, high = column.knots[0], column.knots[-1]
        # Dates move on, and counts grow.
        later = np.inf if column.kind == "date" else high - low
        outside = (values < low - (high - low) / 2) | (values > high + later)
        if above(float(outside.mean()), _OUT_OF_RANGE):
            return "many values out of range"
    return None
