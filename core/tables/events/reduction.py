"""Reducing a table of events to an ordinary one, as of each id's cut-off.

Only the ids and the times are read from all rows. Everything else, down to a column's type, is
read from a copy that holds nothing but the events that count.
"""

import dataclasses
import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.config.events import EventsConfig
from securesplit.core.config.read_options import ReadOptions
from securesplit.core.errors import InputError
from securesplit.core.tables.categories import match_categories
from securesplit.core.tables.cell_store import open_store
from securesplit.core.tables.codes import are_codes
from securesplit.core.tables.columns import FEW_VALUES, Columns, Spelling
from securesplit.core.tables.events import measures
from securesplit.core.tables.events.measures import LAST, SEPARATOR, Plan, PlannedColumn
from securesplit.core.tables.events.times import DAY, Seconds, read_times
from securesplit.core.tables.row_numbers import is_row_number
from securesplit.core.tables.sources.base import Part
from securesplit.core.tables.table import Table, alike_names, listing

log = logging.getLogger(__name__)

# As a cut-off: this moment, by which an event that is in the table has happened, even one of today.
NOW = np.inf
# How far another machine's clock may be ahead of this one.
_CLOCK_SECONDS = 60
# A category is counted if it is among the commonest, and so many ids and such a share have it.
_COUNTED, _LEAST_IDS, _LEAST_SHARE = 10, 10, 0.01
_LONGEST_NAME = 60
# Keeps sums of squares finite.
_HUGE = 1e100
# Fits such a type, and the name of a place in a list.
_IS_NESTED = re.compile(r"^(STRUCT|MAP|UNION)\(|\[\d*\]$").search


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Counted(Table):
    """The events that count, by id and time."""

    owners: NDArray[np.int64]
    ages: Seconds
    in_the_file: Callable[[int], str]

    def place(self, row: int) -> str:
        return self.in_the_file(row)


class Events:
    """Cut-offs are arrays with a time for each of `ids`, or NaN to leave that id out. An event
    counts if it had ended by its id's cut-off."""

    def __init__(self, table: Table, config: EventsConfig) -> None:
        """Takes over the table's cells."""
        self.source, self.config = table, config
        self._time = table.find(config.time, "Set events.time to the column of the events' times")
        start, end = read_times(table, self._time, config.time_zone)
        ahead = start > time.time() + _CLOCK_SECONDS
        for left_out, why in ((np.isnan(start), "no time"), (ahead, "a time in the future")):
            if count := np.count_nonzero(left_out):
                log.warning("%s: %d events have %s, and are left out.", table.path, count, why)
        self._rows = np.flatnonzero(~(np.isnan(start) | ahead))
        owners = [table.ids[row] for row in self._rows.tolist()]
        self.ids = sorted(set(owners))
        places = {id_: place for place, id_ in enumerate(self.ids)}
        self._owners = np.fromiter(map(places.__getitem__, owners), np.int64, len(owners))
        self._ends = end[self._rows]
        self.first, self.last = np.full(len(places), np.inf), np.full(len(places), -np.inf)
        np.minimum.at(self.first, self._owners, self._ends)
        np.maximum.at(self.last, self._owners, self._ends)
        self.end = float(self.last.max(initial=-np.inf))
        """That of the newest event."""
        # The loader went by all rows to tell a row number, and the length of a list.
        self._columns = [
            name
            for name in table.header
            if name in (*table.columns, *table.set_aside) and name != self._time
            if not (name in table.types and any(map(_IS_NESTED, (name, table.types[name]))))
        ]
        table.database.execute("ALTER TABLE cells RENAME TO events")

    def cutoffs(self, by_id: Mapping[str, float]) -> Seconds:
        given = np.array([by_id.get(id_, np.nan) for id_ in self.ids], np.float64)
        return np.where(given == NOW, np.maximum(self.last, time.time()), given)

    def held(self, cutoffs: Seconds) -> NDArray[np.int64]:
        """The places in `ids` of those with an event that counts. No other id gets a row, since
        being in the table would tell of a later event."""
        return np.flatnonzero(self.first <= cutoffs)

    def plan(self, cutoffs: Seconds) -> Plan:
        """Choose the types, the categories and the measures by the events that count."""
        counted, source = self._counted(cutoffs), self.source
        reader = Columns(counted, source.options.missing)
        names = [
            name
            for name in self._columns
            if alike_names([*source.options.numbers, *source.options.categories], name)
            or not is_row_number(source.database, name, source.sql_name(name))
        ]
        # Other dates, such as that of a delivery, are mostly filled in after the event.
        kinds = {name: kind for name, kind in reader.kinds(names).items() if kind != "date"}
        spellings = reader.spellings(kinds)
        planned = (_planned(reader, counted, name, spellings) for name in kinds)
        columns = [column for column in planned if column]
        if left_out := sorted({*names} - {column.name for column in columns}):
            why = "dates, serial numbers, free text or constant"
            log.warning(
                "%s: the events' %s are left out as %s.", source.path, listing(left_out), why
            )
        plan = Plan(time=self._time, windows=self.config.windows, columns=columns)
        first: dict[bytes, str] = {}
        for name, values, _ in self._measured(counted, plan):
            if len(np.unique(values[~np.isnan(values)])) > 1:
                first.setdefault(values.tobytes(), name)
        return plan.model_copy(update={"kept": [*first.values()]})

    def reduced(self, cutoffs: Seconds, plan: Plan) -> Table:
        """A row for each id that is `held`, in that order."""
        ids = [self.ids[place] for place in self.held(cutoffs).tolist()]
        found = [*self._measured(self._counted(cutoffs), plan)]
        arrays = {f"c{n}": values for n, (_, values, _) in enumerate(found, 1)}
        cells, lists = ["(?::VARCHAR[])[place + 1] AS c0"], [ids]
        for cell, (_, _, words) in zip(arrays, found, strict=True):
            cells.append(cell if words is None else f"(?::VARCHAR[])[{cell}::INT + 1] AS {cell}")
            lists += [] if words is None else [words]
        database = open_store()
        database.register("measured", {"place": np.arange(len(ids)), **arrays})
        database.execute(f"CREATE TABLE cells AS SELECT {', '.join(cells)} FROM measured", lists)
        database.unregister("measured")
        names = [name for name, _, _ in found]
        numbers = [name for name, _, words in found if words is None]
        categories = [name for name, _, words in found if words is not None]
        source = self.source
        return Table(
            path=source.path,
            options=ReadOptions(numbers=tuple(numbers), categories=tuple(categories), missing=()),
            ids=ids,
            id_columns=source.id_columns[:1],
            columns=names,
            header=[source.id_columns[0], *names],
            types=dict.fromkeys(numbers, "DOUBLE"),
            parts=[Part(len(ids))],
            database=database,
        )

    def _counted(self, cutoffs: Seconds) -> _Counted:
        """Replaces the last one. Ties go by the cells, so that the file's order does not matter."""
        source, database = self.source, self.source.database
        chosen = np.flatnonzero(self._ends <= cutoffs[self._owners])
        owners, ends = self._owners[chosen], self._ends[chosen]
        arrays = {"event": chosen, "position": self._rows[chosen], "owner": owners, "stop": ends}
        cells = "".join(f", {source.sql_name(name)}" for name in sorted(self._columns))
        database.register("chosen", arrays)
        database.execute(
            f"""CREATE OR REPLACE TABLE cells AS SELECT events.*, event
            FROM events JOIN chosen ON events.rowid = position ORDER BY owner, stop{cells}"""
        )
        database.unregister("chosen")
        chosen = database.execute("SELECT event FROM cells").fetchnumpy()["event"]
        owners, rows = self._owners[chosen], self._rows[chosen]
        same = {field.name: getattr(source, field.name) for field in dataclasses.fields(source)}
        same.update(ids=[self.ids[owner] for owner in owners.tolist()], searched={})
        return _Counted(
            **same,
            owners=owners,
            ages=(cutoffs[owners] - self._ends[chosen]) / DAY,
            in_the_file=lambda row: source.place(rows[row]),
        )

    def _measured(
        self, counted: _Counted, plan: Plan
    ) -> Iterator[tuple[str, Seconds, list[str] | None]]:
        """Each measure's name and values, and the words that these stand for in a category."""
        reader = Columns(counted, counted.options.missing)
        fix = "The model was trained with that column, so add it"
        columns = {counted.find(column.name, fix): column for column in plan.columns}
        spellings = reader.spellings(
            {name: column.kind for name, column in columns.items()},
            before={name: column.spelling for name, column in columns.items()},
        )
        wanted = {plan.time: [*measures.of_times(plan.windows)]}
        wanted |= {one.name: [*measures.of_column(one, plan.windows)] for one in plan.columns}
        if sum(map(len, wanted.values())) > limits.COLUMNS:
            raise InputError(
                f"{counted.path} would give over {limits.COLUMNS:,} measures. Set fewer "
                "events.windows, or leave columns out with the read option ignore."
            )
        database, kept = open_store(), None if plan.kept is None else set(plan.kept)
        # So that a sum is added up in one order, and a resumed run gets the same bits.
        database.execute("SET threads = 1")
        for name, column in [(plan.time, None), *columns.items()]:
            own, words = column.name if column else name, None
            if column is None:
                values = counted.ages
            elif column.kind == "number":
                values = reader.quantities(name, "number", spellings[name]).clip(-_HUGE, _HUGE)
            else:
                values, words = _numbered(*reader.categories(name), column.counted)
            named = {f"{own}{SEPARATOR}{what}": sql for what, sql in wanted[own]}
            named = {one: sql for one, sql in named.items() if kept is None or one in kept}
            results = _aggregated(database, counted, values, [*named.values()])
            for one, result in zip(named, results, strict=True):
                yield one, result, words if one == f"{own}{SEPARATOR}{LAST}" else None


def _aggregated(
    database: duckdb.DuckDBPyConnection, counted: _Counted, values: Seconds, sql: list[str]
) -> list[Seconds]:
    """DuckDB reads NaN as NULL, which every aggregate passes over."""
    if not sql:
        return []
    rows = {"owner": counted.owners, "age": counted.ages, "place": np.arange(len(values))}
    database.register("counted", rows | {"value": values})
    each = ", ".join(f"coalesce(({one})::DOUBLE, 'nan') AS m{n}" for n, one in enumerate(sql))
    found = database.execute(f"SELECT {each} FROM counted GROUP BY owner ORDER BY owner")
    # One spelling of NaN and of zero, so that equal measures have equal bytes.
    return [np.where(np.isnan(one), np.nan, one + 0.0) for one in found.fetchnumpy().values()]


def _numbered(
    found: list[str], codes: NDArray[np.int64], counted: list[str]
) -> tuple[Seconds, list[str]]:
    """Each row's category as a place in a list that begins with the counted ones."""
    slots = np.array(match_categories(found, counted), np.float64)
    slots = np.where(slots < 0, len(counted) + np.arange(len(found)), slots)
    return np.where([word == "" for word in found], np.nan, slots)[codes], [*counted, *found]


def _planned(
    reader: Columns, counted: _Counted, name: str, spellings: Mapping[str, str | None]
) -> PlannedColumn | None:
    if name in spellings:
        values = reader.quantities(name, "number", spellings[name])
        given = alike_names([*counted.options.numbers], name) or Spelling.parse(spellings[name])[1]
        if not given and _are_serial(values):
            return None
        if given or not are_codes(values):
            return PlannedColumn(name=name, kind="number", spelling=spellings[name])
    categories, codes = reader.categories(name)
    filled = np.array([category != "" for category in categories])
    if len(categories) < 2 or filled.sum() > max(FEW_VALUES, 0.8 * filled[codes].sum()):
        return None
    pairs = np.unique(counted.owners * len(categories) + codes)
    holders = np.bincount(pairs % len(categories), minlength=len(categories))
    holders *= [0 < len(category) <= _LONGEST_NAME for category in categories]
    least = max(_LEAST_IDS, _LEAST_SHARE * len(np.unique(counted.owners)))
    common = [n for n in np.argsort(-holders, stable=True)[:_COUNTED] if holders[n] >= least]
    return PlannedColumn(name=name, kind="category", counted=[categories[n] for n in common])


def _are_serial(values: NDArray[Any]) -> bool:
    """Whole numbers that all differ, where so many amounts in that range would not."""
    values = values[~np.isnan(values)]
    if len(values) <= FEW_VALUES or np.isinf(values).any() or (values % 1).any():
        return False
    return len(np.unique(values)) == len(values) and np.ptp(values) < len(values) ** 2 / 20
