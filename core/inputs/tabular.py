"""Turning a table's columns into a model's inputs, by what the training rows showed."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from statistics import NormalDist
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from securesplit.core.config.read_options import ReadOptions, option
from securesplit.core.errors import InputError
from securesplit.core.inputs.image_folders import is_image
from securesplit.core.inputs.text import TextColumn, read_texts, words_of
from securesplit.core.options import Options
from securesplit.core.tables import dates, numbers
from securesplit.core.tables.categories import match_categories, plain
from securesplit.core.tables.codes import are_codes
from securesplit.core.tables.columns import FEW_VALUES, Columns, Kind, Spelling, category_of
from securesplit.core.tables.given import REQUEST, plain_quantities, table_of
from securesplit.core.tables.table import Table, alike_names, listing

logger = logging.getLogger(__name__)

# A stored preprocessing names the way in which it encodes.
Style = Literal["network", "scores", "embedded"]
_FORMATS: dict[Style, int] = {"network": 1, "scores": 2, "embedded": 3}
MAX_CATEGORIES, MAX_CODES = 100, 200_000
# No input but a category's or a term's number is larger than this, whatever the cell holds.
BOUND = 4.0

_NORMAL = NormalDist()
_QUANTILES = [0, *(_NORMAL.cdf(score) for score in np.linspace(-3, 3, 49)), 1]
# Keeps differences between values finite.
_HUGE = 1e150
KNOTS = 101
_WORDS_OF_PROSE = 5
_DAY = 86_400
_WEEK, _YEAR = 7 * _DAY, round(365.2425 * _DAY)
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
# A year among other things, or a month's name beside a number.
_DATE_LIKE = re.compile(
    r".*\w\W+(19|20)\d\d\b.*|(19|20)\d\d\W+\w+\W+\d.*|\d\d?([-/.])\w{2,4}\3\d\d"
    rf"|{_MONTH}\W?\d\d|\d\d?\W?{_MONTH}"
)
_TITLES = {"number": "numbers", "date": "dates", "category": "categories", "text": "text"}


class FittedColumn(Options):
    name: str
    kind: Kind
    spelling: str | None = None
    categories: list[str] = Field([], max_length=MAX_CATEGORIES)
    # Numbers and dates are mapped through these points to a roughly normal score.
    knots: list[Annotated[float, Field(ge=-_HUGE, le=_HUGE)]] = Field([], max_length=KNOTS)
    scores: list[Annotated[float, Field(ge=-BOUND, le=BOUND)]] = Field([])
    marks_missing: bool = False
    cycles: list[Annotated[int, Field(ge=1, le=10**9)]] = Field([], max_length=3)

    @property
    def width(self) -> int:
        return len(self.categories) + bool(self.knots) + self.marks_missing + 2 * len(self.cycles)


class RawColumn(FittedColumn):
    """For a score model, whose learners take a category by its number and a quantity as it is."""

    categories: list[str] = Field([], max_length=MAX_CODES)

    @property
    def width(self) -> int:
        return bool(super().width) + len(self.cycles)


class EmbeddedColumn(FittedColumn):
    """For a network under job format 2. A column with too many categories for an input each gives
    two: how common the category is, and its number from 1, for the network to look up."""

    categories: list[str] = Field([], max_length=MAX_CODES)
    counts: list[int] = Field([], max_length=MAX_CODES)
    """The training rows of each category, if there are too many."""

    @property
    def width(self) -> int:
        return 2 if self.counts else super().width


_FORMS = {"network": FittedColumn, "scores": RawColumn, "embedded": EmbeddedColumn}


def style_for(kind: str, job_format: int) -> Style:
    return "scores" if kind == "scores" else "embedded" if job_format >= 2 else "network"


def codes_in(state: dict[str, Any], start: int = 0) -> dict[int | range, int]:
    """From a stored preprocessing, if any, whose inputs begin at `start`: those that a network must
    look up, a category's one or a text's many, with the count of categories or terms."""
    codes: dict[int | range, int] = {}
    for column in TableEncoder.from_state(state)._columns if state else ():
        if isinstance(column, TextColumn):
            codes[range(start, start + column.width)] = len(column.terms)
        elif isinstance(column, EmbeddedColumn) and column.counts:
            codes[start + 1] = len(column.counts)
        start += column.width
    return codes


@dataclass(frozen=True)
class TableEncoder:
    """Stays with the party: it holds column names, categories and quantiles."""

    _columns: Sequence[FittedColumn | TextColumn]
    _left_out: list[str]
    _missing: list[str] | None
    _style: Style = "network"

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: NDArray[Any],
        columns: Sequence[str] | None = None,
        style: Style = "network",
    ) -> Self:
        """Learn categories and statistics from `rows`, which are positions in the table."""
        missing = None if table.options.missing is None else list(table.options.missing)
        if columns is not None and not len(columns):
            return cls([], [], missing, style)
        reader = Columns(table, missing)
        names = [table.find(name, "Name one of these") for name in columns or table.columns]
        names, texts = [one for name in names for one in table.flattened(name)], texts_in(table)
        kinds = reader.kinds([name for name in names if name not in texts])
        spellings, form = reader.spellings(kinds), _FORMS[style]
        fitted: list[FittedColumn | TextColumn] = []
        in_order = np.sort(rows)  # Picking a long column's rows in any other is slow.
        for name, kind in kinds.items():
            if (
                style != "network"
                and kind == "number"
                and holds_codes(reader, name, spellings[name])
            ):
                kind = "category"
            column = form(
                name=name, kind=kind, spelling=None if kind == "category" else spellings[name]
            )
            fit = _fit_categories if kind == "category" else _fit_quantities
            fitted.append(fit(reader, column, in_order))
        fitted += [TextColumn.fit(table, name, rows) for name in texts if name in names]
        left_out = [column.name for column in fitted if not column.width]
        if len(left_out) == len(fitted):
            why = f"{listing(left_out)}: empty, constant or free text" if names else "only ids"
            raise InputError(
                f"{table.path} has no column to learn from ({why}). "
                "Add columns of numbers, dates or categories that differ between rows, or name a "
                "column of free text in the key text (--text)."
            )
        return cls([column for column in fitted if column.width], left_out, missing, style)

    @property
    def width(self) -> int:
        return sum(column.width for column in self._columns)

    @property
    def names(self) -> list[str]:
        return [column.name for column in self._columns]

    @property
    def slots(self) -> list[int]:
        """For each input, its column's place in `names`."""
        return [n for n, column in enumerate(self._columns) for _ in range(column.width)]

    @property
    def categorical(self) -> list[bool]:
        return [self._columns[n].kind == "category" for n in self.slots]

    @property
    def texts(self) -> dict[str, range]:
        """The inputs of each text column."""
        ends = np.cumsum([column.width for column in self._columns]).tolist()
        return {
            column.name: range(end - column.width, end)
            for column, end in zip(self._columns, ends, strict=True)
            if isinstance(column, TextColumn)
        }

    def reads_as_number(self, name: str) -> bool:
        numbers = [column.name for column in self._columns if column.kind == "number"]
        return bool(alike_names(numbers, name))

    def encode(self, table: Table) -> NDArray[np.float32]:
        """Inputs for all rows of the training file or of a new one: rows x width."""
        given = table.options.missing
        reader = Columns(table, self._missing if given is None else given)
        fix = "The model was trained with that column, so add it"
        columns = {table.find(column.name, fix): column for column in self._columns}
        if len(columns) < len(self._columns):
            raise InputError(f"{table.path} has one column for two with like names. Add the other.")
        spellings = spellings_for(reader, columns)
        inputs = np.zeros((len(table.ids), self.width), np.float32)
        start = 0
        for name, column in columns.items():
            block = inputs[:, start : start + column.width]
            if isinstance(column, TextColumn):
                column.encode(read_texts(table, name), block)
            elif column.kind == "category":
                _encode_categories(*reader.categories(name), column, block, table.path, name)
            else:
                values = reader.quantities(name, column.kind, spellings[name])
                _encode_quantities(values, column, block)
            start += column.width
        return inputs

    def encode_given(
        self, cells: Mapping[str, Sequence[str]], rows: int, options: ReadOptions
    ) -> NDArray[np.float32]:
        """As `encode`, for columns of text. Plainly spelt ones need no table, which is slow."""
        missing = self._missing if options.missing is None else options.missing
        no_value = {word.lower() for word in missing or ()}
        found = [alike_names([*cells], column.name) for column in self._columns]
        if any(len(alike) != 1 for alike in found) or len({a[0] for a in found}) < len(found):
            return self.encode(table_of(cells, rows, options))
        blocks = []
        for (name,), column in zip(found, self._columns, strict=True):
            blocks.append(block := np.zeros((rows, column.width), np.float32))
            if isinstance(column, TextColumn):
                column.encode(cells[name], block)
                continue
            if column.kind == "category":
                keys = np.array([category_of(cell, missing) for cell in cells[name]], object)
                categories, codes = np.unique(keys, return_inverse=True)
                _encode_categories(categories.tolist(), codes, column, block, REQUEST, name)
                continue
            values = plain_quantities(cells[name], column.kind, column.spelling, options, no_value)
            if values is None:
                return self.encode(table_of(cells, rows, options))
            _encode_quantities(values, column, block)
        return np.hstack(blocks)

    def summary(self) -> str:
        """One line on how the columns were read. It names columns, and no values."""
        groups: dict[str, list[str]] = {}
        for column in self._columns:
            title = _TITLES[column.kind]
            way = None if isinstance(column, TextColumn) else Spelling.parse(column.spelling).way
            if way not in (None, "point"):
                title += f" ({way})"
            groups.setdefault(title, []).append(column.name)
        if self._left_out:
            groups["left out as empty, constant or free text"] = self._left_out
        parts = [f"{title}: {listing(names)}" for title, names in groups.items()]
        return "; ".join([f"{len(self._columns)} columns give {self.width} inputs", *parts])

    def state(self) -> dict[str, Any]:
        return {
            "format": _FORMATS[self._style],
            "columns": [column.model_dump() for column in self._columns],
            "left_out": self._left_out,
            "missing": self._missing,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        styles = {number: style for style, number in _FORMATS.items()}
        if (style := styles.get(state.get("format", 0))) is None:
            raise InputError(
                f"The saved preprocessing has format {state.get('format')}, and this version "
                f"reads {max(styles)}. Upgrade SecureSplit."
            )
        columns = [
            TextColumn(**column) if column["kind"] == "text" else _FORMS[style](**column)
            for column in state["columns"]
        ]
        return cls(columns, state["left_out"], state["missing"], style)


def holds_codes(reader: Columns, name: str, spelling: str | None) -> bool:
    """Whether a column of numbers is plainly one of codes, and the user has not said otherwise."""
    if Spelling.parse(spelling)[1] or alike_names([*reader.table.options.numbers], name):
        return False
    return are_codes(reader.quantities(name, "number", spelling))


def texts_in(table: Table) -> list[str]:
    """The columns that are declared as text, as the file spells them."""
    found = (table.find(name, "Correct the key text (--text)") for name in table.text)
    return [*dict.fromkeys(found)]


def spellings_for(
    reader: Columns, columns: Mapping[str, FittedColumn | TextColumn]
) -> dict[str, str | None]:
    """How a file spells the fitted columns, which are given by its names for them."""
    spelt = {name: one for name, one in columns.items() if isinstance(one, FittedColumn)}
    return reader.spellings(
        {name: column.kind for name, column in spelt.items()},
        before={name: _expected_spelling(column) for name, column in spelt.items()},
    )


def _expected_spelling(column: FittedColumn) -> str | None:
    """As in training, with what the training values say about spellings that they did not have."""
    way, detail = Spelling.parse(column.spelling)
    if column.knots and not detail:
        if column.kind == "number" and column.knots == [0, 1]:
            detail = numbers.FLAG
        elif column.kind == "date" and column.knots[0] < -_YEAR:
            # Two-digit years must reach back as far as the four-digit ones did.
            detail = str(min(dates.LAST_YEAR, max(1999, 1980 + int(column.knots[-1] // _YEAR))))
    return Spelling(way, detail).text


def _fit_categories(reader: Columns, column: FittedColumn, rows: NDArray[Any]) -> FittedColumn:
    name, uncapped = column.name, isinstance(column, RawColumn | EmbeddedColumn)
    spelled, codes = reader.categories(name)
    categories = sorted({plain(category) for category in spelled})
    if uncapped:
        # Codes that were handed out one after another stay next to each other.
        categories.sort(key=len)
    places = {category: place for place, category in enumerate(categories)}
    codes = np.array([places[plain(category)] for category in spelled])[codes]
    counts = np.bincount(codes[rows], minlength=len(categories))
    distinct = np.count_nonzero(counts)
    filled = len(rows) - (counts[0] if categories[0] == "" else 0)
    if distinct > max(FEW_VALUES, filled * (0.8 if uncapped else 0.5)):
        # Names, notes and unique codes: only a value that recurs often can teach anything.
        counts[counts < max(5, len(rows) / 100)] = 0
        logger.warning(
            "%s: %r looks like free text or unique codes, so its rare values are left out. %s",
            *(reader.table.path, name, _better_key(name, categories) or _text_key(name)),
        )
    elif distinct > MAX_CATEGORIES and (hint := _better_key(name, categories)):
        reader.table.warn_once(name, f"is read as {distinct:,} categories. {hint}")
    if distinct > 1 and all(_DATE_LIKE.fullmatch(one[:60]) for one in categories if one):
        logger.warning(
            "%s: %r may hold dates in a form that is not known. If so, give it in %s.",
            *(reader.table.path, name, option("date_format", "FORMAT")),
        )
    kept = np.argsort(-counts, kind="stable")[
        : min(np.count_nonzero(counts), MAX_CODES if uncapped else MAX_CATEGORIES)
    ]
    chosen = [categories[index] for index in sorted(kept)] if distinct > 1 else []
    if isinstance(column, EmbeddedColumn) and len(chosen) > MAX_CATEGORIES:
        column = column.model_copy(update={"counts": counts[sorted(kept)].tolist()})
    return column.model_copy(update={"categories": chosen})


def _better_key(name: str, categories: list[str]) -> str:
    """A sentence for values that are plainly the paths of images, or prose."""
    some = categories[:: 1 + len(categories) // 100]
    if 2 * sum(is_image(PurePath(one)) for one in some) > len(some):
        return f"To learn from the images, set images: {name} (--images)."
    words = sum(len(one.split() if one.isascii() else words_of(one)) for one in some)
    return _text_key(name) if words >= _WORDS_OF_PROSE * len(some) else ""


def _text_key(name: str) -> str:
    return f"If it is text to learn from, set text: [{name}] (--text)."


def _encode_categories(
    categories: list[str],
    codes: NDArray[np.int64],
    column: FittedColumn,
    block: NDArray[np.float32],
    path: Path | str,
    name: str,
) -> None:
    slots = np.array(match_categories(categories, column.categories))[codes]
    if isinstance(column, RawColumn):
        block[:, 0] = np.where(slots < 0, np.nan, slots)
    elif isinstance(column, EmbeddedColumn) and column.counts:
        # An unknown category is as rare as any can be.
        block[:, 0] = (np.log([1, *column.counts]) / 2 - 1).clip(max=BOUND)[slots + 1]
        block[:, 1] = slots + 1
    else:
        block[slots >= 0, slots[slots >= 0]] = 1
    empty = (codes == 0) & (categories[0] == "")
    unknown = np.count_nonzero((slots < 0) & ~empty)
    # Among thousands of codes, some new ones are to be expected.
    if unknown > (len(slots) / 4 if len(column.categories) > MAX_CATEGORIES else 0):
        logger.warning(
            "%s: %r has %d unknown values (absent or rare in training), read as no category.",
            *(path, name, unknown),
        )


def _fit_quantities(reader: Columns, column: FittedColumn, rows: NDArray[Any]) -> FittedColumn:
    values = reader.quantities(column.name, column.kind, column.spelling)
    counts_up = len(values) > FEW_VALUES and values[0] in (0, 1)
    if counts_up and np.array_equal(values, np.arange(len(values)) + values[0]):
        logger.warning(
            "%s: %r counts the rows, so the model may learn their order. If it is a row number, "
            "set %s.",
            *(reader.table.path, column.name, option("ignore", column.name)),
        )
    values = values[rows]
    present = values[~np.isnan(values)]
    present.clip(-_HUGE, _HUGE, out=present).sort()
    present += 0.0  # Turns -0.0 into 0.0, which sorting leaves in file order.
    column = column.model_copy(update={"marks_missing": 0 < len(present) < len(values)})
    if not len(present) or present[0] == present[-1]:
        return column
    knots = np.unique(present[np.around((len(present) - 1) * np.array(_QUANTILES)).astype(int)])
    ranks = (present.searchsorted(knots, "left") + present.searchsorted(knots, "right")) / 2
    scores = np.clip([_NORMAL.inv_cdf(rank / len(present)) for rank in ranks], -BOUND, BOUND)
    cycles = [
        period
        for period in (_DAY, _WEEK, _YEAR)
        if column.kind == "date" and np.ptp(present) > period and np.ptp(present % period) > 0
    ]
    fitted = {"knots": knots.tolist(), "scores": scores.tolist(), "cycles": cycles}
    return column.model_copy(update=fitted)


def _encode_quantities(
    values: NDArray[np.float64], column: FittedColumn, block: NDArray[np.float32]
) -> None:
    values = values.clip(-_HUGE, _HUGE)
    if isinstance(column, RawColumn):
        # From the middle value, so that large numbers keep their differences in 32 bits.
        middle = column.knots[len(column.knots) // 2] if column.knots else 0
        phases = [values % period / period for period in column.cycles]
        values -= middle
        for slot, part in enumerate([values.clip(-1e30, 1e30, out=values), *phases]):
            block[:, slot] = part
        return
    parts = [np.interp(values, column.knots, column.scores)] if column.knots else []
    for period in column.cycles:
        angles = 2 * np.pi * (values % period) / period
        parts += [np.sin(angles), np.cos(angles)]
    if column.marks_missing:
        parts.append(np.isnan(values).astype(np.float64))
    block[:] = np.nan_to_num(np.column_stack(parts)).clip(-BOUND, BOUND)
