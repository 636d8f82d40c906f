"""Where one side's rows are, and how they become one row an id."""

from pathlib import Path
from typing import Any, ClassVar

from securesplit.core.config.read_options import ReadOptions
from securesplit.core.options import Options


class TableConfig(Options):
    """The keys that the labels and a party share. They stay with the side that owns the table."""

    LOCATION: ClassVar[set[str]] = {"path"}

    path: Path | None = None
    id: str | None = None
    read: ReadOptions = ReadOptions()

    def __str__(self) -> str:
        """What messages call it."""
        return str(self.path)

    def reading(self) -> dict[str, Any]:
        """The keys that hold for new rows too, wherever those are."""
        keys = TableConfig.model_fields.keys() - self.LOCATION
        return self.model_dump(mode="json", include=keys, exclude_defaults=True)
