"""Querying PostgreSQL, which spells each value as it does in its own CSV export."""

import contextlib
import os
import re
import socket
from collections.abc import Callable, Iterator
from typing import Any

from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.extras import optional
from securesplit.core.tables.sources.databases import (
    Database,
    QueryFailed,
    Result,
    Row,
    Wanted,
    is_whole,
    quoted,
)

_CONNECT_SECONDS = 10
# For one transaction, so that they hold behind a connection pool too. The server's own deadline
# frees it of a query that the client has given up on.
_SETTINGS = """SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = 'ISO';
    SET LOCAL IntervalStyle = 'postgres'; SET LOCAL extra_float_digits = 1;
    SET LOCAL statement_timeout = {}"""
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}").fullmatch
# An index helps only if a column is compared in its own type. By the type's number: that type,
# and which texts are values of it.
_KEY_TYPES: dict[int, tuple[str, Callable[[str], object]]] = {
    **dict.fromkeys((20, 21, 23), ("int8", is_whole)),
    1700: ("numeric", re.compile(r"-?[0-9]+(\.[0-9]+)?").fullmatch),
    2950: ("uuid", _UUID),
    1042: ("bpchar", bool),
}


class Postgres(Database):
    def __init__(self, config: TableConfig) -> None:
        super().__init__(config)
        self._driver = optional("psycopg", "postgres", "Reading from PostgreSQL")
        self._connection: Any = None

    @contextlib.contextmanager
    def rows(self, seconds: float, wanted: Wanted | None = None) -> Iterator[Result]:
        connection = self._connection = self._connection or self._connect()
        try:
            # A frozen server would not hear a request to cancel, so the line is cut.
            with (
                socket.socket(fileno=os.dup(connection.fileno())) as line,
                self._deadline(seconds, lambda: _cut(line)),
            ):
                connection.execute(_SETTINGS.format(round(1000 * seconds) + 1000))
                cursor = connection.execute(f"{self._select} LIMIT 0")
                types = {column.name: column.type_code for column in cursor.description}
                header = [column.name for column in cursor.description]
                if wanted is None:
                    with cursor.copy(f"COPY ({self._select}) TO STDOUT") as copy:
                        yield header, copy.rows()
                else:
                    yield header, self._some(cursor, types, wanted)
                connection.rollback()
        except self._driver.Error as error:
            self.close()
            raise QueryFailed(
                f"Could not query {self._config} ({_cause(error)}). Check the database, and that "
                "'query' is one SELECT.",
                type(error).__name__,
            ) from error
        except BaseException:
            self.close()
            raise

    def _some(self, cursor: Any, types: dict[str, int], wanted: Wanted) -> Iterator[Row]:
        tests, values = [], []
        for number, (name, texts) in enumerate(wanted.items(), 1):
            kind, fits = _KEY_TYPES.get(types.get(name, 0), ("text", bool))
            tests.append(f"{quoted(name)}{'::text' * (kind == 'text')} = ANY(${number}::{kind}[])")
            values.append([text for text in texts if fits(text) and "\0" not in text])
        found = cursor.execute(f"{self._select} WHERE {' AND '.join(tests)}", values).pgresult
        for row in range(found.ntuples):
            cells = (found.get_value(row, column) for column in range(found.nfields))
            yield [None if cell is None else cell.decode() for cell in cells]

    def _connect(self) -> Any:
        config, driver = self._config, self._driver
        try:
            connection = driver.connect(
                config.database,
                password=_password(config),
                connect_timeout=max(round(min(_CONNECT_SECONDS, config.query_seconds)), 2),
                client_encoding="UTF8",
                fallback_application_name="securesplit",
                # Its placeholders are the server's, so a % in the query is only that.
                cursor_factory=driver.RawCursor,
                prepare_threshold=None,
            )
        except driver.Error as error:
            raise QueryFailed(
                f"Could not connect to {config} ({_cause(error)}). Check 'database', that the "
                "server runs, and the password in password_env or password_file.",
                _cause(error),
            ) from error
        connection.read_only = True
        return connection

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None


def _password(config: TableConfig) -> str | None:
    """Read at each login, so that it can change. Without one, libpq looks in its usual places."""
    if config.password_env:
        if password := os.environ.get(config.password_env):
            return password
        # Not quoted, in case it is the password itself.
        raise InputError(f"For {config}, the variable that password_env names is not set. Set it.")
    if config.password_file is None:
        return None
    try:
        return config.password_file.read_text("utf-8-sig", "replace").rstrip("\r\n")
    except OSError as error:
        raise InputError(
            f"For {config}, password_file cannot be read: {error.strerror}. Check the path."
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).partition("\n")[0].split())


def _cut(line: socket.socket) -> None:
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
