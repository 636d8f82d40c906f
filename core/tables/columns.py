"""What a column holds (numbers, dates or categories), and its values however they are spelled."""

import datetime
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

import duckdb
import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.read_options import option
from securesplit.core.errors import InputError
from securesplit.core.tables import dates, numbers
from securesplit.core.tables.table import Table, fold

Kind = Literal["number", "date", "category"]

# Up to this many distinct values, a mix such as 0, 1, 2, "3+" is a set of categories.
FEW_VALUES = 20
_MISSING = ("na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n")
# These could be categories, but among numbers or dates they can only mean that there is none.
_NO_QUANTITY = (
    *_MISSING,
    *("-", "--", "\u2013", "\u2014", ".", "?", "none", "nil", "missing", "unknown", "0000-00-00"),
    *("#div/0!", "#value!", "#ref!", "#name?", "#num!", "#null!"),
)
# For each kind, the read option that settles the way in which it is spelled, and the ways.
SPELLING_OPTION = {"number": "decimal", "date": "date_order"}
_WAYS = {"number": numbers.WAYS, "date": dates.WAYS}
_PRESENT = "word <> '' AND NOT list_contains($missing, lower(word))"


# Of distinct values, so that neither one frequent word nor row order decides.
_SAMPLE = f"(SELECT DISTINCT word FROM one WHERE {_PRESENT} ORDER BY md5(word) LIMIT 1000)"


class Spelling(NamedTuple):
    """How a column writes its values. As text, which is how it is stored: "comma; eur"."""

    way: str | None
    """The decimal mark or the date order; None if immaterial."""
    detail: str = ""
    """The numbers' unit, or the last year that two digits stand for."""

    @classmethod
    def parse(cls, text: str | None) -> Self:
        way, _, detail = (text or "").partition("; ")
        return cls(way or None, detail)

    @property
    def text(self) -> str | None:
        return f"{self.way or ''}; {self.detail}" if self.detail else self.way


class UnreadableColumn(InputError):
    def __init__(self, message: str, column: str = "") -> None:
        super().__init__(message)
        self.column = column


def category_of(word: str, missing: Sequence[str] | None) -> str:
    """What the spellings of one category have in common: "Plus " is "plus", "2.0" is "2"."""
    key = fold(word)
    if key in (_MISSING if missing is None else map(fold, missing)):
        return ""
    return re.sub(r"^(-?\d+)\.0+$|(?<=[^\W\d])\.$", r"\1", key)


@dataclass(frozen=True)
class Columns:
    """Reads a table's columns. `missing` are the words for no value, if not the usual ones."""

    table: Table
    missing: Sequence[str] | None
    last_resort: str = "or, to train, name the column in the read option categories or ignore"

    def kinds(self, names: Sequence[str]) -> dict[str, Kind]:
        """Each column's kind, as the read options give it or else as all its cells show it."""
        self.table.check_ignored()
        options = self.table.options
        lists: dict[Kind, tuple[str, Sequence[str]]] = {
            "number": ("numbers", options.numbers),
            "date": ("dates", options.dates),
            "category": ("categories", options.categories),
        }
        given = {
            self.table.find(name, f"Correct the read option {key}"): kind
            for kind, (key, listed) in lists.items()
            for name in listed
        }
        return {name: given.get(name) or self._guess_kind(name) for name in names}

    def spellings(
        self, kinds: Mapping[str, Kind], before: Mapping[str, str | None] | None = None
    ) -> dict[str, str | None]:
        """The text of the `Spelling` of each column of numbers or dates; None if immaterial.

        A column's own cells decide; then how it was spelled `before`, unless this file is plainly
        spelled otherwise; then the file's other columns. What is still open is refused.
        """
        settled: dict[str, str | None] = {}
        stored = {name: Spelling.parse(text) for name, text in (before or {}).items()}
        for kind in _WAYS:
            names = [name for name in kinds if kinds[name] == kind]
            units = {
                name: self._unit(name, stored.get(name)) if kind == "number" else ""
                for name in names
            }
            possible = {name: self._possible(name, kind, units[name]) for name in names}
            clear = {name: ways[0] for name, ways in possible.items() if len(ways) == 1}
            ways = set(clear.values())
            shared = ways.pop() if len(ways) == 1 else None
            known = {name: spelling.way for name, spelling in stored.items()}
            if any(known.get(name) not in (None, way) for name, way in clear.items()):
                known = {}
            for name, unit in units.items():
                way = clear.get(name) or known.get(name) or shared
                way = way or self._default(name, kind, unit)
                detail = unit if kind == "number" else self._century(name, way, stored.get(name))
                settled[name] = Spelling(way, detail).text
        return settled

    def quantities(self, name: str, kind: str, spelling: str | None) -> NDArray[np.float64]:
        """Numbers, or dates in seconds since 1970, with NaN for no value."""
        value = self._sql(kind, *Spelling.parse(spelling))
        if kind == "number" and name in self.table.numeric:
            value = "cell::DOUBLE"
        elif kind == "number" and spelling in (None, "point") and self._is_bare(name):
            value = numbers.BARE_SQL
        # None of the usual words for no value reads as one, so they need not be looked for.
        # Outside a CASE, DuckDB would work out the slow spellings for plain numbers too.
        sql = "SELECT coalesce(CASE WHEN {} THEN {} END, 'nan') FROM one"
        if self.missing:
            return self._query(name, sql.format(_PRESENT, value))[0]
        return self.table.query(name, sql.format("cell IS NOT NULL", value))[0]

    def categories(self, name: str) -> tuple[list[str], NDArray[np.int64]]:
        """The distinct categories, sorted, with "" for no value, and each row's position there."""
        words, codes = self.table.words(name)
        keys = [self.category(word) for word in words]
        positions = {key: position for position, key in enumerate(sorted(set(keys)))}
        return list(positions), np.array([positions[key] for key in keys])[codes]

    def category(self, word: str) -> str:
        return category_of(word, self.missing)

    def _query(self, name: str, sql: str) -> list[NDArray[Any]]:
        missing = [*_NO_QUANTITY, *(word.lower() for word in self.missing or ())]
        return self.table.query(name, sql, missing=missing)

    def _first(self, name: str, condition: str) -> tuple[int, str] | None:
        sql = f"SELECT position, word FROM one WHERE CASE WHEN {condition} THEN {_PRESENT} END"
        key = (name, condition, *(self.missing or ()))
        if key not in self.table.searched:
            rows, words = self._query(name, f"{sql} LIMIT 1")
            self.table.searched[key] = (int(rows[0]), words[0]) if len(rows) else None
        return self.table.searched[key]

    def _sql(self, kind: str, way: str | None, detail: str = "") -> str:
        way = way or _WAYS[kind][0]
        if kind == "number":
            return numbers.number_sql(way, detail)
        formats = self.table.options.date_format
        for form in formats:
            try:
                with self.table.database.cursor() as cursor:
                    cursor.execute("SELECT try_strptime('', ?)", [form])
            except duckdb.Error as error:
                raise InputError(
                    f"{form!r} is no date format. Write {option('date_format', '%d.%m.%Y')} with "
                    "the codes of strptime."
                ) from error
        return dates.date_sql(way, int(detail or dates.LAST_YEAR), formats)

    def _either(self, kind: str, unit: str = "") -> str:
        return f"coalesce({', '.join(self._sql(kind, way, unit) for way in _WAYS[kind])})"

    def _guess_kind(self, name: str) -> Kind:
        numeric = name in self.table.numeric
        if not (numeric or self._first(name, "true")):
            return "category"
        if self._is_compact_dates(name):
            return "date"
        # The usual case, in a search that `spellings` then need not repeat.
        if numeric or self._is_time(name) or self._is_plain(name):
            return "number"
        if not self._first(name, r"regexp_matches(word, '[\d\x{FF10}-\x{FF19}]')"):
            return "category"
        if not self._first(name, f"{self._either('number')} IS NULL"):
            return "number"
        if not self._first(name, f"{self._either('date')} IS NULL"):
            return "date"
        code = r"regexp_matches(word, '\d.*\pL|\pL.*\d')"
        (distinct,), (as_number,), (as_date,), (codes,) = self._query(
            name,
            f"""SELECT count(*), count(number), count({self._either("date")}),
                count(*) FILTER (number IS NULL AND {code})
            FROM (SELECT word, {self._either("number")} AS number FROM {_SAMPLE})""",
        )
        many = distinct > min(FEW_VALUES, len(self.table.ids) // 3)
        if many and self._own_unit(name, numbers.IS_AMOUNT):
            return "number"
        readable: dict[Kind, int] = {"number": as_number, "date": as_date}
        for kind, count in readable.items():
            if 2 * count < distinct:
                continue
            are_codes = kind == "number" and codes >= max(3, distinct / 10)
            if many and not are_codes:
                return kind
            other = "codes" if many else "text and has few values"
            self.table.warn_once(name, f"mixes {kind}s with {other}, so it is read as categories.")
            break
        return "category"

    def _is_plain(self, name: str) -> bool:
        return not self._misfit(name, "number", "point")

    def _is_bare(self, name: str) -> bool:
        return not self._first(name, f"{numbers.BARE_SQL} IS NULL")

    def _misfit(self, name: str, kind: str, way: str, unit: str = "") -> tuple[int, str] | None:
        """The first cell that cannot be read in this way."""
        if (kind, way, unit) == ("number", "point", "") and self._is_bare(name):
            return None
        return self._first(name, f"{self._sql(kind, way, unit)} IS NULL")

    def _is_time(self, name: str) -> bool:
        return self.table.types.get(name) in ("INTERVAL", "TIME", "TIME_NS", "TIME WITH TIME ZONE")

    def _is_compact_dates(self, name: str) -> bool:
        if self._first(name, f"NOT {dates.IS_COMPACT}") or not self._first(name, "true"):
            return False
        return not self._first(name, f"{self._sql('date', None)} IS NULL")

    def _unit(self, name: str, stored: Spelling | None) -> str:
        if stored and stored.detail:
            return stored.detail
        if name in self.table.numeric or self._is_plain(name):
            return ""
        if not self._first(name, f"{self._either('number')} IS NULL"):
            return ""
        # A model that was trained on bare numbers knows of no unit, though a currency is harmless.
        if stored:
            return self._own_unit(name, numbers.IS_MONEY, times=False)
        return numbers.TIME if self._is_time(name) else self._own_unit(name, "true")

    def _own_unit(self, name: str, condition: str, times: bool = True) -> str:
        """The unit of most values, where they meet `condition` and no value has another."""
        (distinct,), (timed,), (clocks,), (units,), (with_unit,), (unit,) = self._query(
            name,
            rf"""SELECT count(*), count({numbers.TIME_SQL}),
                count(*) FILTER (regexp_matches(word, '\d:\d\d')),
                count(DISTINCT unit), count(unit) FILTER ({condition}), coalesce(min(unit), '')
            FROM (SELECT word, nullif({numbers.UNIT_SQL}, '') AS unit FROM {_SAMPLE}
                WHERE {self._either("number")} IS NULL)""",
        )
        if times and clocks and timed == distinct:
            return numbers.TIME
        ((values,),) = self._query(name, f"SELECT count(*) FROM {_SAMPLE}")
        return str(unit) if units == 1 and 2 * with_unit > values else ""

    def _century(self, name: str, way: str | None, stored: Spelling | None) -> str:
        """The last year that two digits stand for. Only a first reading looks at today's date."""
        given = self.table.options.last_year
        if stored:
            return str(given or stored.detail)
        if not self._first(name, f"NOT {dates.IS_ISO}"):
            return ""
        # Read so, only two-digit years come out before the year 1000.
        seconds = self._sql("date", way, "999")
        (years,) = self.table.query(
            name,
            f"""SELECT DISTINCT year(to_timestamp({seconds})) AS year
            FROM (SELECT DISTINCT word FROM one WHERE NOT {dates.IS_ISO}) WHERE year < 1000""",
        )
        if not len(years) or given:
            return str(given or "")
        this_year = datetime.datetime.now(datetime.UTC).year
        last = dates.choose_last_year((years % 100).tolist(), this_year)
        read = last - (last - years) % 100
        if read.min() < this_year - 57 or read.max() > this_year + 10:
            self.table.warn_once(
                name,
                f"has two-digit years, which are read as {read.min()} to {read.max()}. If that is "
                f"wrong, set {option('last_year', 'YEAR')} to the latest year that they can mean.",
            )
        return str(last)

    def _possible(self, name: str, kind: str, unit: str) -> list[str]:
        """The ways that read every cell of the column."""
        if kind == "number" and name in self.table.numeric:
            return list(_WAYS[kind])
        chosen = getattr(self.table.options, SPELLING_OPTION[kind])
        failures = {
            way: self._misfit(name, kind, way, unit) for way in _WAYS[kind] if chosen in (None, way)
        }
        if possible := [way for way, failure in failures.items() if not failure]:
            return possible
        # The spelling that got furthest is the likelier one.
        (row, word), way = max((failure, way) for way, failure in failures.items() if failure)
        where = f"{self.table.path}, {self.table.place(row)}: {word[:60]!r} in {name!r}"
        if not self._first(name, f"{self._either(kind, unit)} IS NULL"):
            raise UnreadableColumn(
                f"{where} does not fit {SPELLING_OPTION[kind]}={way}, which the read options or "
                f"the rows above it give. Spell the column's {kind}s one way.",
                name,
            )
        what = f"{kind} in {unit!r}" if unit not in ("", numbers.FLAG) else kind
        form = f"or give its form in {option('date_format', 'FORMAT')}; " if kind == "date" else ""
        raise UnreadableColumn(
            f"{where} is not a {what}. Correct it; {form}or set {option('missing', 'WORD')} if it "
            f"means no value; {self.last_resort}.",
            name,
        )

    def _default(self, name: str, kind: str, unit: str) -> str | None:
        first, second = _WAYS[kind]
        differ = f"{self._sql(kind, first, unit)} <> {self._sql(kind, second, unit)}"
        if name in self.table.numeric or not (doubt := self._first(name, differ)):
            return None
        row, word = doubt
        # Where the decimal mark is a comma, files are separated by something else.
        delimiter = self.table.csv.delimiter if self.table.csv else ","
        if kind == "number" and (delimiter == "," or (delimiter != ";" and "," not in word)):
            return first
        key = SPELLING_OPTION[kind]
        raise UnreadableColumn(
            f"{self.table.path}, {self.table.place(row)}: {word!r} in {name!r} can be read as two "
            f"different {kind}s. Set {option(key, first)} or {key}={second}.",
            name,
        )
