"""What every source of rows does."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.tables.csv_files import CsvFile

CheckHeader = Callable[[list[str], CsvFile | None], None]


@dataclass(frozen=True)
class Part:
    """Rows that lie together, as those of one file do."""

    rows: int
    csv: CsvFile | None = None
    name: str = ""
    """Among several files, which this is."""
    order: NDArray[np.int64] | None = None
    """If the rows have been sorted, the position that each had before."""

    def place(self, row: int) -> str:
        row = row if self.order is None else int(self.order[row])
        place = f"line {self.csv.line_of(row)}" if self.csv else f"row {row + 1}"
        return f"{place} of {self.name}" if self.name else place


@dataclass(frozen=True)
class Loaded:
    """What is in the table `cells`, whose columns c0, c1, ... have the names in `header`."""

    header: list[str]
    parts: list[Part]
    types: dict[str, str] = field(default_factory=dict)
    """Of the columns that are not text as it was written."""
    nested: dict[str, str] = field(default_factory=dict)
    """Why each nested column is left out, or "" if its parts stand for it."""


class Source(ABC):
    name: Path | str
    """What messages call it, which holds no credentials. Only files have a Path."""

    @abstractmethod
    def load(
        self,
        database: duckdb.DuckDBPyConnection,
        options: ReadOptions,
        is_id: Callable[[str], bool],
        check_header: CheckHeader,
    ) -> Loaded:
        """Create the table `cells`. `check_header` comes before rows of text, whose faults may
        only follow from the header's."""
