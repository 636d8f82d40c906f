"""The rows of a query, as the text that a CSV export of them would hold."""

import contextlib
import itertools
import json
from collections.abc import Callable, Iterable

import duckdb

from securesplit.core import limits
from securesplit.core.config.read_options import ReadOptions
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.tables.cell_store import bound_memory
from securesplit.core.tables.sources.base import CheckHeader, Loaded, Part, Source
from securesplit.core.tables.sources.databases import Database, Row
from securesplit.core.tables.sources.postgres import Postgres
from securesplit.core.tables.sources.sqlite import Sqlite

_CELLS_AT_ONCE, _LARGE_BYTES = 100_000, 32 * 2**20


def database_of(config: TableConfig) -> Database:
    return Sqlite(config) if config.sqlite_file else Postgres(config)


class Query(Source):
    def __init__(self, config: TableConfig) -> None:
        self.name, self._seconds = str(config), config.query_seconds
        self._queried = database_of(config)

    def load(
        self,
        database: duckdb.DuckDBPyConnection,
        options: ReadOptions,
        is_id: Callable[[str], bool],
        check_header: CheckHeader,
    ) -> Loaded:
        with contextlib.closing(self._queried), self._queried.rows(self._seconds) as (names, rows):
            fetched = FetchedRows(str(self.name), [name.strip() for name in names], rows)
            return fetched.load(database, options, is_id, check_header)


class FetchedRows(Source):
    """Some rows of a query, which are here already."""

    def __init__(self, name: str, header: list[str], rows: Iterable[Row]) -> None:
        self.name, self._header, self._rows = name, header, rows

    def load(
        self,
        database: duckdb.DuckDBPyConnection,
        options: ReadOptions,
        is_id: Callable[[str], bool],
        check_header: CheckHeader,
    ) -> Loaded:
        check_header(self._header, None)
        return _load_rows(database, self.name, [*self._header], self._rows)


def _load_rows(
    database: duckdb.DuckDBPyConnection, name: object, header: list[str], rows: Iterable[Row]
) -> Loaded:
    """They are sorted, since a database may give them in another order when a run is resumed."""
    columns = ", ".join(f"c{n}" for n in range(len(header)))
    cells = ", ".join(f"coalesce(one[{n + 1}], '')" for n in range(len(header)))
    database.execute(f"CREATE TABLE fetched ({columns.replace(',', ' VARCHAR,')} VARCHAR)")
    rows, count, size = iter(rows), 0, 0
    while some := [*itertools.islice(rows, 1 + _CELLS_AT_ONCE // len(header))]:
        if (count := count + len(some)) > limits.IDS:
            raise InputError(f"{name} gives more than {limits.IDS:,} rows. Narrow the query.")
        text = json.dumps(some, ensure_ascii=False)
        if size < _LARGE_BYTES <= (size := size + len(text)):
            bound_memory(database, size, len(header))
        listed = """SELECT unnest(from_json(?, '[["VARCHAR"]]')) AS one"""
        database.execute(f"INSERT INTO fetched SELECT {cells} FROM ({listed})", [text])
    database.execute("CREATE TABLE cells AS SELECT *, rowid AS was FROM fetched ORDER BY ALL")
    order = database.execute("SELECT was FROM cells").fetchnumpy()["was"]
    database.execute("DROP TABLE fetched; ALTER TABLE cells DROP was")
    return Loaded(header, [Part(count, order=order)])
