"""The keys of a table of events, and of the times as of which it is read."""

import zoneinfo
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, field_validator, model_validator

from securesplit.core.options import Options

TimeUnit = Literal["second", "minute", "hour", "day", "week", "month"]


def _known_zone(name: str) -> str:
    try:
        zoneinfo.ZoneInfo(name)
    except (LookupError, OSError, ValueError):
        raise ValueError(f"'{name}' is no time zone. Write one such as Europe/Berlin.") from None
    return name


Zone = Annotated[str, AfterValidator(_known_zone)]


class EventsConfig(Options):
    time: str = Field(min_length=1)
    time_zone: Zone | None = None
    windows: tuple[Annotated[int, Field(ge=1, le=36_500)], ...] = Field(
        (7, 30, 90, 365), min_length=1, max_length=8
    )
    """In days."""

    @model_validator(mode="before")
    @classmethod
    def _column_alone(cls, value: Any) -> Any:
        return {"time": value} if isinstance(value, str) else value

    @field_validator("windows")
    @classmethod
    def _shortest_first(cls, windows: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(windows)))
