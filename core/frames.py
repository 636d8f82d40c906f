"""Data frames of pandas, Polars or Arrow, all of which are handled as Arrow tables."""

import sys
from dataclasses import dataclass, field
from typing import Any, Self

from securesplit.core.errors import InputError
from securesplit.core.extras import optional


def arrow() -> Any:
    return optional("pyarrow", "frames", "A data frame")


def is_frame(value: object) -> bool:
    """A series offers Arrow's stream too, but has no columns."""
    return hasattr(type(value), "__arrow_c_stream__") and any(
        hasattr(type(value), name) for name in ("columns", "schema")
    )


@dataclass(frozen=True, eq=False)
class Frame:
    table: Any = field(repr=False)
    name: str
    """What messages call it."""

    @classmethod
    def of(cls, rows: Any, name: str = "The frame") -> Self:
        if isinstance(rows, Frame):
            return cls(rows.table, name)
        if not is_frame(rows):
            raise InputError(
                f"{name} is a {type(rows).__name__}. Give a DataFrame of pandas or Polars, or a "
                "Table of Arrow; collect a lazy frame first."
            )
        pa, pandas = arrow(), sys.modules.get("pandas")
        try:
            is_pandas = pandas and isinstance(rows, pandas.DataFrame)
            table = _from_pandas(rows) if is_pandas else pa.table(rows)
        except pa.ArrowException as error:
            raise InputError(f"Could not read {name} ({error}). Change that column.") from error
        if not table.num_columns:
            raise InputError(f"{name} has no columns. Give a frame with ids and their values.")
        return cls(table, name)


def _from_pandas(frame: Any) -> Any:
    """An index counts as a column only if it has a name."""
    pa = arrow()

    def column(series: Any) -> Any:
        if series.dtype.name.startswith(("period", "interval", "Sparse", "float16")):
            return as_text(series)
        try:
            return pa.array(series, from_pandas=True)
        except (pa.ArrowException, OverflowError, TypeError):
            return as_text(series)  # Such as numbers among words, as a CSV file would have them.

    def as_text(series: Any) -> Any:
        pairs = zip(series, series.isna(), strict=True)
        return pa.array([None if gap else str(value) for value, gap in pairs], pa.string())

    index = frame.index
    levels = [name for name in index.names if name is not None and name not in frame.columns]
    named = [*((name, index.get_level_values(name)) for name in levels), *frame.items()]
    return pa.table([column(one) for _, one in named], names=[str(name) for name, _ in named])
