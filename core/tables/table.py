"""A user's table: its ids, its columns, and its cells as they were written."""

import dataclasses
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.config.read_options import ReadOptions, option
from securesplit.core.config.table import IdColumns, TableConfig, id_names
from securesplit.core.errors import InputError
from securesplit.core.tables import id_columns
from securesplit.core.tables.cell_store import open_store
from securesplit.core.tables.csv_files import CsvFile, lacks_header
from securesplit.core.tables.parquet_files import is_number_type
from securesplit.core.tables.row_numbers import is_row_number
from securesplit.core.tables.sources import source_of
from securesplit.core.tables.sources.base import Part, Source

logger = logging.getLogger(__name__)

_TOTALS = {"total", "totals", "grandtotal", "sum"}


@dataclass(frozen=True, eq=False, repr=False)
class Table:
    """Cells stay in a DuckDB table whose columns are called c0, c1, ...

    Users' names never enter a query. Error messages quote ids and cells, so they are for the
    file's owner only.
    """

    path: Path | str
    """What messages call it. Only files have a Path."""
    options: ReadOptions
    ids: list[str]
    id_columns: tuple[str, ...]
    columns: list[str]
    header: list[str]
    # Of the columns that come from Parquet or a frame.
    types: dict[str, str]
    parts: list[Part]
    database: duckdb.DuckDBPyConnection
    # Row numbers and nested columns: not in `columns`, but there for a model that asks for them.
    set_aside: list[str] = dataclasses.field(default_factory=list)
    # The first cell that met a condition, since fitting and encoding look for the same ones.
    searched: dict[tuple[str, ...], tuple[int, str] | None] = dataclasses.field(
        default_factory=dict
    )
    # The columns of free text, as the user has named them.
    text: tuple[str, ...] = ()

    @cached_property
    def numeric(self) -> frozenset[str]:
        """Parquet columns that hold numbers and not their spelling."""
        return frozenset(name for name, kind in self.types.items() if is_number_type(kind))

    @property
    def csv(self) -> CsvFile | None:
        return self.parts[0].csv

    def warn_once(self, column: str, message: str) -> None:
        """For what is found each time that a column is looked at."""
        if (key := ("warned", column, message)) not in self.searched:
            self.searched[key] = None
            logger.warning("%s: %r %s", self.path, column, message)

    def written_ids(self) -> list[str]:
        return id_columns.written_ids(self)

    def spelt_ids(self) -> list[str]:
        """The ids before they are normalised, as their owner knows them."""
        return id_columns.formed_ids(self)

    def find(self, name: str, fix: str) -> str:
        """The file's own spelling of a column's name; case, spaces and underscores may differ."""
        if aside := not alike_names(self.columns, name) and alike_names(self.set_aside, name):
            return aside[0]
        return _find(self.path, self.columns, name, fix)

    def flattened(self, name: str) -> list[str]:
        """The columns that were made of a struct or a list, or else the column itself."""
        inner = [one for one in self.columns if one.startswith((f"{name}.", f"{name}["))]
        nested = name in self.set_aside and re.search(r"^STRUCT|\]$", self.types.get(name, ""))
        return inner if inner and nested else [name]

    def check_ignored(self) -> None:
        """Refuse a misspelt name in `ignore`, which would let its column into training."""
        for name in self.options.ignore:
            _find(self.path, self.header, name, "Correct the read option ignore")

    def sql_name(self, column: str) -> str:
        return f"c{self.header.index(column)}"

    def query(self, column: str, sql: str, **values: Any) -> list[NDArray[Any]]:
        """Run `sql` over `one`, a view of one column: `position`, `cell`, and `word` as text."""
        cell = self.sql_name(column)
        one = f"SELECT rowid AS position, {cell} AS cell, trim({cell}::VARCHAR) AS word FROM cells"
        with self.database.cursor() as cursor:
            result = cursor.execute(f"WITH one AS NOT MATERIALIZED ({one}) {sql}", values)
            return [np.asarray(array) for array in result.fetchnumpy().values()]

    def words(self, column: str) -> tuple[list[str], NDArray[np.int64]]:
        """The column's distinct texts, sorted, and for each row the position of its own."""
        words, counts = self.query(
            column, "SELECT coalesce(word, '') AS w, count(*) FROM one GROUP BY w ORDER BY w"
        )
        (rows,) = self.query(column, "SELECT position FROM one ORDER BY coalesce(word, '')")
        codes = np.empty(len(rows), np.int64)
        codes[rows] = np.repeat(np.arange(len(words)), counts)
        return words.tolist(), codes

    def place(self, row: int) -> str:
        """Where a row is, for a message. Reads the file again."""
        for part in self.parts:
            if row < part.rows:
                break
            row -= part.rows
        return part.place(row)


def read_table(
    path: Path,
    id_column: str | None,
    options: ReadOptions = ReadOptions(),  # noqa: B008
    *,
    id_setting: str = "--id",
) -> Table:
    """`open_table` for a file."""
    return open_table(TableConfig(path=path, id=id_column, read=options), id_setting)


def open_table(config: TableConfig, id_setting: str = "--id", repeats: bool = False) -> Table:
    """Read a table with one row an id, unless it `repeats` them as one of events does.
    `id_setting` is what messages tell the user to change.

    With no id named, the ids are in the column called `id`, or else the rows are numbered.
    """
    source = source_of(config)
    path, id_column, options = source.name, config.id, config.read
    fix = f"Set {id_setting} to the column that identifies a row"

    def choose_id(names: list[str], csv: CsvFile | None) -> tuple[str, ...]:
        named = any(map(_is_among(id_column or "id"), names))
        if not named and csv and options.skip is None and not options.header and lacks_header(csv):
            raise InputError(
                f"{path} seems to have no header: its first row is {listing(names, 4)}. Add one, "
                f"or name the columns in {option('header', 'A,B,C')}. If that row is the "
                "header, set skip=0."
            )
        return find_id_columns(path, names, id_column or "id", fix) if id_column or named else ()

    table, nested = load_table(source, options, id_column or "id", choose_id, config.normalize)
    if table.csv and len(table.ids) > 1 and _ends_in_totals(table, numbered=not id_column):
        logger.warning("%s: the last row holds totals, and is left out.", path)
        table.ids.pop()
        table.database.execute("DELETE FROM cells WHERE rowid = ?", [len(table.ids)])
    id_columns.refuse_unusable(table, config.normalize, fix)
    if not repeats:
        id_columns.refuse_repeats(table, config.normalize, id_setting)
    id_columns.warn_of_formatted_numbers(table)
    # A new file may lack an ignored column; a misspelt name is caught when training.
    ignored = {column for name in options.ignore for column in alike_names(table.columns, name)}
    ignored |= {
        column
        for whole in ignored & nested.keys()
        for column in [*table.columns, *nested]
        if column.startswith((f"{whole}.", f"{whole}["))
    }
    columns = [name for name in table.columns if name not in ignored]
    aside = _set_aside(table, columns, {k: v for k, v in nested.items() if k not in ignored})
    kept = [name for name in columns if name not in aside]
    return dataclasses.replace(table, columns=kept, set_aside=aside, text=config.text)


def fold(text: str) -> str:
    """Text without what does not change its meaning: case, spacing and the form of accents."""
    return " ".join(unicodedata.normalize("NFKC", text).replace("\0", "").casefold().split())


def listing(
    names: Sequence[str], most: int = 12, after: Callable[[str], str] = lambda _: ""
) -> str:
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(repr(name[:60]) + after(name) for name in names[:most]) + rest


def name_key(name: str) -> str:
    return re.sub(r"[ _]", "", fold(name))


def alike_names(names: list[str], name: str) -> list[str]:
    if name in names:
        return [name]
    return [other for other in names if other and name_key(other) == name_key(name)]


def _find(path: Path | str, names: list[str], name: str, fix: str) -> str:
    alike = alike_names(names, name)
    if len(alike) != 1:
        has = listing(alike or names) or "only ids"
        raise InputError(f"{path} has no column {name!r}; it has {has}. {fix}.")
    return alike[0]


def find_id_columns(
    path: Path | str, names: list[str], given: IdColumns, fix: str
) -> tuple[str, ...]:
    """The table's own names for the id columns. One whose name holds a comma comes first."""
    whole = isinstance(given, str) and alike_names(names, given)
    found = [_find(path, names, one, fix) for one in ([str(given)] if whole else id_names(given))]
    if len(found) > limits.ID_PARTS:
        raise InputError(f"An id has at most {limits.ID_PARTS} columns. {fix}.")
    if twice := [name for name in found if found.count(name) > 1]:
        raise InputError(f"{path}: the id column {twice[0]!r} is named twice. {fix}.")
    return tuple(found)


def _is_among(given: IdColumns) -> Callable[[str], bool]:
    keys = set(map(name_key, [str(given), *id_names(given)])) - {""}
    return lambda name: name_key(name) in keys


def load_table(
    source: Source,
    options: ReadOptions,
    id_name: IdColumns,
    choose_id: Callable[[list[str], CsvFile | None], tuple[str, ...]],
    rules: Sequence[str] = (),
    may_be_empty: bool = False,
) -> tuple[Table, dict[str, str]]:
    """The table with all its columns, and what there is to say about the nested ones."""
    database, path = open_store(), source.name
    chosen: tuple[str, ...] = ()

    def check_header(header: list[str], csv: CsvFile | None) -> None:
        nonlocal chosen
        names = [name for name in header if name]
        chosen = choose_id(names, csv)
        _check_names(path, names)

    try:
        loaded = source.load(database, options, _is_among(id_name), check_header)
    except OSError as error:
        raise InputError(f"Could not read {path}: {error.strerror}. Check the path.") from error
    except duckdb.Error as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"Could not read {path} ({cause}). Export it again.") from error
    header = loaded.header
    if not chosen:
        logger.warning(
            "%s: the rows are numbered, as no id is named. If there is one, set --id.", path
        )
        numbered = f"SELECT *, rowid + 1 AS c{len(header)} FROM cells"
        database.execute(f"CREATE OR REPLACE TABLE cells AS {numbered}")
        header.extend(chosen := ("id",))
    columns = [name for name in header if name and name not in chosen]
    table = Table(path, options, [], chosen, columns, header, loaded.types, loaded.parts, database)
    ids = id_columns.formed_ids(table, rules)
    if len(ids) > limits.IDS:
        raise InputError(f"{path} has more than {limits.IDS:,} rows. Use a part of it.")
    if not ids and not may_be_empty:
        raise InputError(f"{path} has a header and no rows. Export the table again.")
    table.ids.extend(ids)
    for index in (index for index, name in enumerate(header) if not name):
        if database.execute(f"FROM cells WHERE trim(c{index}::VARCHAR) <> '' LIMIT 1").fetchone():
            logger.warning("%s: column %d has no name, and is left out.", path, index + 1)
    return table, loaded.nested


def _ends_in_totals(table: Table, numbered: bool) -> bool:
    cells = ", ".join(map(table.sql_name, table.id_columns))
    sql = f"SELECT concat({cells}), concat(c0) FROM cells ORDER BY rowid DESC LIMIT 1"
    ((id_, first),) = table.database.execute(sql).fetchall()
    return any(name_key(word) in _TOTALS for word in ([id_, first] if numbered else [id_]))


def _set_aside(table: Table, columns: list[str], nested: dict[str, str]) -> list[str]:
    """The columns that are no features, unless the read options give them a type."""
    reasons = nested | {
        name: "is a row number that a tool added, and is left out of training. If it is data, "
        f"set {option('numbers', name)}"
        for name in columns
        if is_row_number(table.database, name, table.sql_name(name))
    }
    for name in (*table.options.numbers, *table.options.dates, *table.options.categories):
        for wanted in alike_names([*reasons], name):
            if wanted not in nested or name in table.options.categories:
                del reasons[wanted]
    for name, reason in reasons.items():
        if reason:
            logger.warning("%s: %r %s.", table.path, name, reason)
    return [name for name in reasons if name in columns]


def _check_names(path: Path | str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise InputError(
                f"{path} has two columns called {name!r}. Rename one; or, if the header is further "
                f"down, set {option('skip', 'LINES')}."
            )
        seen.add(name)
