"""Finding the header of a CSV file, and handing the rows below it to DuckDB."""

import csv
import dataclasses
import itertools
import logging
import os
import re
import shutil
import statistics
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb

from securesplit.core.config.read_options import ReadOptions, option
from securesplit.core.errors import InputError
from securesplit.core.tables.text_files import not_text, open_text

logger = logging.getLogger(__name__)

_DELIMITERS = ",;\t|"
_QUOTES = {None: '"', "double": '"', "single": "'", "none": ""}
_HEAD_LINES = 200
_LINE_CHARACTERS = 2_000_000


@dataclass(frozen=True)
class CsvFile:
    path: Path
    options: ReadOptions
    delimiter: str
    header: list[str]
    lines_above_rows: int

    def load(self, database: duckdb.DuckDBPyConnection, table: str) -> "CsvFile":
        """Create `table`, with text columns c0, c1, ... and without blank rows.

        Returns the file as it was read in the end.
        """
        # Short rows are padded with NULL and long ones spill over, so that both can be found.
        names = [*(f"c{index}" for index in range(len(self.header))), "spill"]
        quote = _QUOTES[self.options.quote]
        try:
            with self._piped_rows() as pipe:
                database.execute(
                    f"""CREATE OR REPLACE TABLE {table} AS FROM read_csv($pipe, auto_detect=false,
                        header=false, columns=$columns, delim=$delimiter, quote=$quote,
                        escape=$escape, new_line='\\n', nullstr=chr(10), allow_quoted_nulls=false,
                        null_padding=true, parallel=false)
                    WHERE CASE WHEN trim(c0) > ' ' THEN true
                        ELSE regexp_matches(concat({", ".join(names)}), '[^\\s\\pZ]') END""",
                    {
                        "pipe": pipe,
                        "columns": dict.fromkeys(names, "VARCHAR"),
                        "delimiter": self.delimiter,
                        "quote": quote,
                        "escape": "\\" if quote and self.options.escape == "backslash" else quote,
                    },
                )
        except duckdb.InvalidInputException as error:
            raise self._malformed() from error
        last = max(index for index, name in enumerate(self.header) if name.strip())
        if database.execute(f"FROM {table} WHERE c{last} IS NULL OR trim(spill) <> ''").fetchone():
            raise self._malformed()
        if self.options.quote is None and (swallowed := self._swallowed(database, table)):
            # Real text holds commas and line breaks, but not a row's worth of tabs on each line.
            if self.delimiter == "\t" and not self._quotes_cells():
                fix = f"Quotes are read as text; {option('quote', 'double')} makes it one value"
                logger.warning("%s. %s.", swallowed, fix)
                unquoted = self.options.model_copy(update={"quote": "none"})
                return dataclasses.replace(self, options=unquoted).load(database, table)
            fix = f"If they are rows, set {option('quote', 'none')}, and if not, quote=double"
            logger.warning("%s. %s.", swallowed, fix)
        return self

    def line_of(self, row: int) -> int:
        return next(itertools.islice(self._rows(strict=False), row, None), (0, []))[0]

    def _swallowed(self, database: duckdb.DuckDBPyConnection, table: str) -> str | None:
        """Where a stray quote, closed by another further down, has made one value of many rows."""
        gaps = len(self.header) - 1
        cells = ", ".join(f"c{index}" for index in range(gaps + 1))
        # Beside a single comma, an address of two lines would look like rows.
        fewest = 3 if gaps == 1 and self.delimiter == "," else 2
        # Where most values of several lines are unlike rows, the file quotes its prose properly.
        found = database.execute(
            f"""SELECT min(rowid) FILTER (alike), arg_min(len(lines), rowid) FILTER (alike) FROM (
                SELECT rowid, string_split(concat_ws($delimiter, {cells}), chr(10)) AS lines,
                    list_min(list_transform(
                        lines, lambda line: len(string_split(line, $delimiter)))) > {max(gaps, 1)}
                    AS alike
                FROM {table} WHERE contains(concat({cells}), chr(10)))
            WHERE len(lines) >= {fewest} HAVING 2 * count(*) FILTER (alike) > count(*)""",
            {"delimiter": self.delimiter},
        ).fetchone()
        if not found:
            return None
        where = f"{self.path}, line {self.line_of(found[0])}"
        return f"{where}: a value in quotes spans {found[1]} lines that look like rows"

    def _quotes_cells(self) -> bool:
        with open_text(self.path, self.options.encoding, 0) as file:
            return any(re.search(r'(^|\t)"[^\t]*"(\t|$)', line) for line in file)

    def _rows(self, strict: bool) -> Iterator[tuple[int, list[str]]]:
        """The line and cells of each row. Slow, and only for messages: DuckDB counts no lines."""
        with open_text(self.path, self.options.encoding, self.lines_above_rows) as file:
            reader = _reader(file, self.delimiter, self.options, strict)
            line = first = self.lines_above_rows + 1
            try:
                for cells in reader:
                    if "".join(cells).strip():
                        yield line, cells
                    line = first + reader.line_num
            except csv.Error as error:
                raise InputError(
                    f"{self.path}, line {line}: a quoted value does not end properly ({error}). "
                    f"Set {option('escape', 'backslash')} if a quote within a value is written "
                    '\\", or quote=none if the file does not quote its values. Otherwise close '
                    'the quote, and write a quote within a value as "".'
                ) from error

    def _malformed(self) -> InputError:
        width = len(self.header)
        named = max(index for index, name in enumerate(self.header) if name.strip()) + 1
        for line, cells in self._rows(strict=True):
            if len(cells) < named or "".join(cells[width:]).strip():
                return InputError(
                    f"{self.path}, line {line}: the header has {width} cells and this row "
                    f"{len(cells)}. Mend or remove it; quote values that hold {self.delimiter!r}. "
                    f"If quotes are at fault, set {option('quote', 'none')} or escape=backslash."
                )
        return InputError(f"{self.path} is not well-formed CSV. Export it again.")

    @contextmanager
    def _piped_rows(self) -> Iterator[str]:
        """A path that yields the rows as plain UTF-8, with no copy of the data left on disk."""
        source, sink = os.pipe()

        def feed() -> None:
            with (
                suppress(BrokenPipeError),
                os.fdopen(sink, "w", encoding="utf-8") as pipe,
                open_text(self.path, self.options.encoding, self.lines_above_rows) as file,
            ):
                shutil.copyfileobj(file, pipe)

        with ThreadPoolExecutor(1) as pool:
            fed = pool.submit(feed)
            try:
                yield f"/dev/fd/{source}"
            finally:
                os.close(source)
                fed.result()


def open_csv(path: Path, options: ReadOptions, is_id: Callable[[str], bool]) -> CsvFile:
    """The header is the row that names the id column, below titles that fill fewer cells.

    If there is none, the header is the first full row, and the caller reports what it lacks.
    """
    skip = options.skip or 0
    with open_text(path, options.encoding, skip) as file:
        lines = [file.readline(_LINE_CHARACTERS) for _ in range(_HEAD_LINES)]
    if "\0" in lines[0]:
        raise not_text(path, options.encoding)
    if options.header:
        delimiter = max(options.delimiter or _DELIMITERS, key="".join(lines).count)
        return CsvFile(path, options, delimiter, list(options.header), skip)
    candidates = []
    for delimiter in options.delimiter or _DELIMITERS:
        reader = _reader(lines, delimiter, options)
        rows = []
        with suppress(csv.Error):
            for cells in reader:
                if filled := sum(bool(cell.strip()) for cell in cells):
                    rows.append((filled, cells, skip + reader.line_num))
        if _has_row_names([cells for _, cells, _ in rows], lines, delimiter):
            rows = [(rows[1][0], ["", *rows[0][1]], rows[0][2])]
        usual = statistics.median_high([filled for filled, _, _ in rows] or [0])
        fullest = 0
        for filled, cells, end in rows if options.skip is None else rows[:1]:
            if filled > fullest:
                full = 2 * filled > usual
                names_id = full and any(map(is_id, cells))
                rank = (names_id, names_id or (full and 2 * fullest <= usual), filled)
                candidates.append((rank, CsvFile(path, options, delimiter, cells, end)))
                fullest = filled
    if not candidates:
        raise InputError(f"{path} has no header and no rows. Export the table again.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def lacks_header(file: CsvFile) -> bool:
    """Whether the row taken for the header looks like the rows below it."""
    with open_text(file.path, file.options.encoding, file.lines_above_rows) as text:
        lines = [text.readline(_LINE_CHARACTERS) for _ in range(_HEAD_LINES)]
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(filter(None, _reader(lines, file.delimiter, file.options)))
    is_number = re.compile(r" *[-+]?\d[-\d.,:/ ]*").fullmatch
    columns = [(name, cells) for name, *cells in zip(file.header, *rows, strict=False) if cells]
    if above_numbers := [name for name, cells in columns if name and all(map(is_number, cells))]:
        # Years, and a data frame's 0, 1, 2, are names.
        whole = [int(name) for name in above_numbers if name.isdecimal() and len(name) < 5]
        if len(whole) < 2 or any(b - a != 1 for a, b in itertools.pairwise(whole)):
            return all(map(is_number, above_numbers))
        return False
    return any(name and name in cells for name, cells in columns)


def _has_row_names(rows: list[list[str]], lines: list[str], delimiter: str) -> bool:
    """R's write.table starts each row with its number in quotes, and gives that no header cell."""
    numbered = re.compile(rf'"\d+"{re.escape(delimiter)}').match
    return (
        lines[0].startswith('"')
        and all(numbered(line) for line in lines[1:] if line.strip())
        and {len(cells) - len(rows[0]) for cells in rows[1:]} == {1}
        and any(cells[-1] for cells in rows[1:])
    )


def _reader(
    lines: Iterable[str], delimiter: str, options: ReadOptions, strict: bool = False
) -> Any:
    quote = _QUOTES[options.quote]
    return csv.reader(
        lines,
        delimiter=delimiter,
        quotechar=quote or None,
        quoting=csv.QUOTE_MINIMAL if quote else csv.QUOTE_NONE,
        escapechar="\\" if quote and options.escape == "backslash" else None,
        skipinitialspace=True,
        strict=strict,
    )
