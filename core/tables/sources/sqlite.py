"""Querying an SQLite file."""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterator

from securesplit.core.tables.sources.databases import (
    Database,
    QueryFailed,
    Result,
    Wanted,
    is_whole,
    quoted,
)


class Sqlite(Database):
    """Each query opens the file anew, and so sees one that has been replaced."""

    @contextlib.contextmanager
    def rows(self, seconds: float, wanted: Wanted | None = None) -> Iterator[Result]:
        assert self._config.sqlite_file
        address = f"{self._config.sqlite_file.absolute().as_uri()}?mode=ro"
        wanted = wanted or {}
        tests = (f"{quoted(name)} IN (SELECT value FROM json_each(?))" for name in wanted)
        # A column without a type may hold 7 or '7', and those differ.
        values = [json.dumps([*one, *map(int, filter(is_whole, one))]) for one in wanted.values()]
        late = threading.Event()
        try:
            with (
                contextlib.closing(sqlite3.connect(address, seconds, uri=True)) as connection,
                self._deadline(seconds, late.set),
            ):
                connection.set_progress_handler(late.is_set, 10_000)
                where = f" WHERE {' AND '.join(tests)}" if wanted else ""
                cursor = connection.execute(self._select + where, values)
                header = [name for name, *_ in cursor.description]
                yield header, ([*map(_text, row)] for row in cursor)
        except sqlite3.Error as error:
            raise QueryFailed(
                f"Could not query {self._config} ({error}). Check the file, and that 'query' is "
                "one SELECT.",
                getattr(error, "sqlite_errorname", type(error).__name__),
            ) from error


def _text(value: object) -> str | None:
    return None if value is None else value.hex() if isinstance(value, bytes) else str(value)
