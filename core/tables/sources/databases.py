"""What PostgreSQL and SQLite have in common: a query that only reads, and ends in time."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError

Row = Sequence[str | None]
Result = tuple[list[str], Iterator[Row]]
# For some columns, the values that are looked for.
Wanted = Mapping[str, Sequence[str]]


class QueryFailed(InputError):
    """The database's own words may quote a value, and `brief` never does."""

    def __init__(self, message: str, brief: str) -> None:
        super().__init__(message)
        self.brief = brief


class Database(ABC):
    """For one thread at a time."""

    def __init__(self, config: TableConfig) -> None:
        if not config.query:
            raise InputError(f"{config} has no query. Set 'query', such as: select * from people")
        self._config, self._select = config, enclosed(config.query)

    @abstractmethod
    def rows(
        self, seconds: float, wanted: Wanted | None = None
    ) -> contextlib.AbstractContextManager[Result]:
        """The query's header and rows, as text. With `wanted`, it may leave out any row that has
        none of the values in one of those columns. Raises QueryFailed."""

    def close(self) -> None:  # noqa: B027
        """The next query connects again."""

    @contextlib.contextmanager
    def _deadline(self, seconds: float, interrupt: Callable[[], None]) -> Iterator[None]:
        late = threading.Event()

        def expire() -> None:
            late.set()
            interrupt()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception as error:
            if not late.is_set():
                raise
            brief = f"no answer within {seconds:g} s"
            fix = "Check the database, or raise query_seconds"
            raise QueryFailed(f"{self._config} gave {brief}. {fix}.", brief) from error
        finally:
            timer.cancel()
            timer.join()


def enclosed(query: str) -> str:
    """So that a clause can follow. It has lines of its own, since it may end in a comment."""
    return f"SELECT * FROM (\n{query.rstrip().rstrip(';')}\n) AS q"


def quoted(column: str) -> str:
    return 'q."' + column.replace('"', '""') + '"'


def is_whole(text: str) -> bool:
    """Whether a 64-bit integer is spelt so."""
    digits = text.removeprefix("-")
    return digits.isascii() and digits.isdigit() and len(digits) < 20 and abs(int(text)) < 2**63
