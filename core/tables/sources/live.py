"""Looking a few rows up in a database, with a deadline that holds whatever the database does."""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.tables.sources.databases import QueryFailed, Row, enclosed
from securesplit.core.tables.sources.queries import database_of

log = logging.getLogger(__name__)

C = TypeVar("C", bound=TableConfig)
Fetched = tuple[list[str], list[Row]]

_FIRST_ROWS = 1_000


def first_rows(config: C) -> C:
    query = config.query and f"{enclosed(config.query)} LIMIT {_FIRST_ROWS}"
    return config.model_copy(update={"query": query})


class LiveTable:
    """Any thread may ask. Only one query runs at a time, on a connection that is kept."""

    def __init__(self, config: TableConfig) -> None:
        self._config, self._database = config, database_of(config)
        self._turn = threading.Lock()
        self._last: Future[Fetched] | None = None
        self._failure = ""

    def fetch(self, wanted: Mapping[str, Sequence[str]], seconds: float) -> Fetched | None:
        """The header, and at least the rows that have a wanted value in each of those columns.
        None if the database fails or is late."""
        until = time.monotonic() + (seconds := min(seconds, self._config.query_seconds))
        if not self._turn.acquire(timeout=seconds):
            return None
        try:
            # While an earlier query hangs, no caller is kept waiting for another.
            if self._last and not self._last.done():
                return None
            self._last = self._begin(wanted, seconds)
            try:
                found = self._last.result(max(until - time.monotonic(), 0))
            except TimeoutError:
                self._note(f"no answer within {seconds:g} s")
            except InputError as error:
                self._note(error.brief if isinstance(error, QueryFailed) else str(error))
            else:
                self._note("")
                return found
            return None
        finally:
            self._turn.release()

    def _begin(self, wanted: Mapping[str, Sequence[str]], seconds: float) -> Future[Fetched]:
        """On a thread that nothing waits for at exit."""
        outcome: Future[Fetched] = Future()

        def work() -> None:
            try:
                try:
                    outcome.set_result(self._query(wanted, seconds))
                except QueryFailed:
                    # The database may have closed the kept connection long ago.
                    outcome.set_result(self._query(wanted, seconds))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        return outcome

    def _query(self, wanted: Mapping[str, Sequence[str]], seconds: float) -> Fetched:
        with self._database.rows(seconds, wanted) as (header, rows):
            return [name.strip() for name in header], list(rows)

    def _note(self, failure: str) -> None:
        if failure and not self._failure:
            log.warning("Look-ups in %s fail (%s), so answers are partial.", self._config, failure)
        elif self._failure and not failure:
            log.info("Look-ups in %s work again.", self._config)
        self._failure = failure
