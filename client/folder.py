"""What every participant keeps in its folder beside checkpoints: its design, and its model.

Each kind of participant extends these two with its own fields.
"""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict

from securesplit.core.config.job import Mode
from securesplit.core.config.sides import PartyConfig
from securesplit.core.config.table import TableConfig
from securesplit.core.storage.manifests import Manifest


class Design(Manifest):
    """All that stays fixed during a run."""

    FILE, KIND = "design.safetensors", "party's design"

    party: str
    run_id: str
    seed: int
    mode: Mode = "vertical"


class Finished(Design):
    FILE, KIND = "model.safetensors", "party's model"
    MISSING: ClassVar[str] = "holds no finished model. Check the path, or finish training."


class Source(BaseModel):
    """How a table was read, so that new rows can be read in the same way: its `reading`."""

    model_config = ConfigDict(extra="allow")

    id: str | list[str]
    normalize: list[str] = []
    read: dict[str, Any] = {}

    def at(self, rows: Path | TableConfig, **more: Any) -> PartyConfig:
        # A stored folder may not name code to import.
        keys = {**self.model_dump(), "model": None, **more}
        return PartyConfig.parse(keys, "The stored model").at(rows)
