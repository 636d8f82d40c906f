"""Columns of times, in seconds since 1970.

Whatever a cell leaves open is settled so that an event is as late as it can be, and a cut-off as
early. An event that seems to come before a cut-off then did.
"""

import datetime
import zoneinfo
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from securesplit.core.config.events import TimeUnit
from securesplit.core.tables.columns import Columns
from securesplit.core.tables.table import Table

Seconds = NDArray[np.float64]

DAY = 86_400
_LENGTHS = {"second": 1, "minute": 60, "hour": 3_600, "day": DAY, "week": 7 * DAY}
_FIRST_MONDAY = 4 * DAY
# Clocks change on the half hour. Beyond these ends a time has no place in Python's calendar.
_SLOT, _CALENDAR = 1_800, (-6e10, 2.5e11)

_NAMES_A_ZONE = r"(:\d\d|t\d{6})([:.,]\d+)* ?([ap]\.?m\.? ?)?([-+]\d|z\b|[a-z]{3})"
_AT_MIDNIGHT = r"[ t]00:00(:00(\.0+)?)? ?[-+a-z]"
_A_MONTH = r"^(\d{4}\W?\d\d?|(\pL+\W*|\d\d?\W)\d{4}|\pL+\W*\d\d)$"


class Span(NamedTuple):
    """What each cell stands for: a second, a minute, a day or a month. NaN where it is empty."""

    start: Seconds
    end: Seconds


def read_times(table: Table, column: str, zone: str | None) -> Span:
    """`zone` is that of the cells that name none. No cell's reading depends on another's, but for
    the order of day and month."""
    reader = Columns(table, table.options.missing, "or name another column for the times")
    # As if read before, so that the column's years do not choose the century of two digits.
    spelling = reader.spellings({column: "date"}, before={column: None})[column]
    start = np.floor(reader.quantities(column, "date", spelling)).clip(*_CALENDAR)
    tests = (
        f"coalesce(regexp_matches(lower(word), '{pattern}'), false) AS test{n}"
        for n, pattern in enumerate((_NAMES_A_ZONE, _AT_MIDNIGHT, _A_MONTH))
    )
    zoned, midnight, monthly = table.query(column, f"SELECT {', '.join(tests)} FROM one")
    # Tools write a day as its midnight, so that time says no more than the day.
    end = start + np.select([midnight | (start % DAY == 0), start % 60 == 0], [DAY, 60], 1)
    monthly = monthly & ~np.isnan(start)
    end[monthly] = _month_starts(start[monthly], later=1)
    if zone and not any(form.startswith("unix") for form in table.options.date_format):
        local = ~(zoned | np.isnan(start))
        start[local] -= _offsets(start[local], zone, max)
        end[local] -= _offsets(end[local] - 1, zone, min)
    return Span(start, end)


def rounded_down(times: Seconds, unit: TimeUnit) -> Seconds:
    """In UTC, with weeks from Monday."""
    if unit == "month":
        return _month_starts(times)
    return times - (times - _FIRST_MONDAY) % _LENGTHS[unit]


def shown(seconds: float) -> str:
    return f"{np.datetime64(int(seconds), 's')} UTC".replace("T", " ", 1)


def _month_starts(times: Seconds, later: int = 0) -> Seconds:
    months = times.astype(np.int64).astype("datetime64[s]").astype("datetime64[M]") + later
    return np.asarray(months.astype("datetime64[s]").astype(np.int64), np.float64)


def _offsets(local: Seconds, zone: str, choose: Callable[[Iterable[float]], float]) -> Seconds:
    """How far these times are ahead of UTC. `choose` decides for the hour that comes twice."""
    clock = zoneinfo.ZoneInfo(zone)
    slots, places = np.unique(local // _SLOT, return_inverse=True)

    def offset(slot: float, fold: int) -> float:
        moment = datetime.datetime.fromtimestamp(slot * _SLOT, datetime.UTC)
        ahead = moment.replace(tzinfo=clock, fold=fold).utcoffset()
        return ahead.total_seconds() if ahead else 0

    return np.array([choose(offset(slot, fold) for fold in (0, 1)) for slot in slots])[places]
