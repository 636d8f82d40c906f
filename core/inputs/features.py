"""A party's data, whether a table or its share of a benchmark's pixels.

Only what concerns pixels imports PyTorch, and only once it is called.
"""

import copy
import hashlib
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from securesplit.core import limits
from securesplit.core.config.formats import PIXELS_SUFFIX as PIXELS_SUFFIX
from securesplit.core.config.sides import PartyConfig
from securesplit.core.config.table import TableConfig
from securesplit.core.errors import InputError
from securesplit.core.ids.rules import normalized
from securesplit.core.inputs.tabular import Style, TableEncoder
from securesplit.core.storage import State
from securesplit.core.storage.state import load_state, save_state
from securesplit.core.tables.events.measures import Plan
from securesplit.core.tables.events.reduction import Events
from securesplit.core.tables.events.times import DAY, Seconds, shown
from securesplit.core.tables.table import Table, open_table

if TYPE_CHECKING:
    from torch import Tensor

    from securesplit.core.inputs.canvas import Canvas
    from securesplit.core.inputs.patches import Patches

log = logging.getLogger(__name__)


class Features(ABC):
    ids: list[str]
    canvas: "Canvas | None" = None
    """None for a table."""

    @abstractmethod
    def fit(self, rows: NDArray[Any]) -> State:
        """The preprocessing, fitted on these rows alone."""

    @abstractmethod
    def encode(self, preprocessing: State) -> NDArray[np.float32]:
        """The model's inputs, one row for each id."""

    def fingerprint(self, inputs: NDArray[np.float32]) -> str:
        """Changes if the data does, which would make a resumed run train on other rows."""
        digest = hashlib.sha256("\0".join(self._written_ids()).encode())
        digest.update(np.ascontiguousarray(inputs).data)
        return digest.hexdigest()

    def _written_ids(self) -> list[str]:
        return self.ids

    def with_id_rules(self, rules: Sequence[str]) -> Self:
        """For ids that were given as a list. A table's are normalised as it is read."""
        if not rules:
            return self
        features, first = copy.copy(self), dict[str, int]()
        features.ids = normalized(self.ids, rules)
        for row, id_ in enumerate(features.ids):
            if not 0 < len(id_.encode()) <= limits.ID_BYTES:
                raise InputError(f"ids[{row}] is empty or too long once normalised. Correct it.")
            if first.setdefault(id_, row) != row:
                raise InputError(
                    f"ids[{first[id_]}] and ids[{row}] are both {id_!r} once normalised. Keep one "
                    "row for each person."
                )
        return features

    def fit_patches(self, preprocessing: State, rows: NDArray[Any], seed: int) -> State:
        """For images: what `patches` needs, fitted on these rows alone."""
        import torch

        from securesplit.core.inputs.patches import fit_patches

        assert self.canvas
        inputs = torch.from_numpy(self.encode(preprocessing))
        return fit_patches(self.canvas, inputs, torch.from_numpy(rows), seed)

    def patches(self, fitted: State, inputs: "Tensor") -> "Patches":
        """For images: the fixed features of `inputs`, computed ahead of training."""
        from securesplit.core.inputs.patches import Patches

        assert self.canvas
        patches = Patches(self.canvas, fitted, inputs.device)
        patches.remember(inputs)
        return patches


class TableFeatures(Features):
    def __init__(self, table: Table) -> None:
        self.table = table
        self.ids = self.table.ids

    def _written_ids(self) -> list[str]:
        return self.table.written_ids()

    def fit(self, rows: NDArray[Any], style: Style = "network") -> State:
        return {"table": TableEncoder.fit(self.table, rows, style=style).state()}

    def encode(self, preprocessing: State) -> NDArray[np.float32]:
        if "table" not in preprocessing:
            raise InputError(
                f"The model was not trained on a table, and {self.table.path} is one. If a column "
                "has the paths of images, name it in the key images (--images)."
            )
        self.follow(preprocessing.get("events"))
        encoder = TableEncoder.from_state(preprocessing["table"])
        log.info("%s: %s", self.table.path, encoder.summary())
        return encoder.encode(self.table)

    def follow(self, plan: State | None) -> None:
        """Make `table` the one that a model with this plan for events takes."""
        if plan:
            raise InputError(
                f"The model was trained on events. Give --events with the column of their times in "
                f"{self.table.path}, as in training."
            )


class EventFeatures(TableFeatures):
    """Events as of some cut-offs, by default the table's end. `table` has the measures of the
    plan that was last fitted or encoded with, or else those that all its rows call for."""

    def __init__(self, events: Events, cutoffs: Seconds | None = None) -> None:
        self.events = events
        self.cutoffs = np.full(len(events.ids), events.end) if cutoffs is None else cutoffs
        self.held = events.held(self.cutoffs)
        self.ids = [events.ids[place] for place in self.held.tolist()]
        self._plan: State | None = None

    @cached_property
    def table(self) -> Table:  # type: ignore[override]
        return self.events.reduced(self.cutoffs, self.events.plan(self.cutoffs))

    def fit(self, rows: NDArray[Any], style: Style = "network") -> State:
        own = np.full(len(self.cutoffs), np.nan)
        own[self.held[rows]] = self.cutoffs[self.held[rows]]
        self.follow(plan := self.events.plan(own).model_dump(mode="json"))
        return super().fit(rows, style) | {"events": plan}

    def follow(self, plan: State | None) -> None:
        if not plan:
            raise InputError("The model was trained on one row an id. Leave out --events.")
        if plan != self._plan:
            stored = Plan.parse(plan, "The stored model, which may need a newer SecureSplit")
            self.table, self._plan = self.events.reduced(self.cutoffs, stored), plan

    def staleness(self) -> str | None:
        """A warning once the table's end is further back than its shortest window is long."""
        days, events = int((time.time() - self.events.end) // DAY), self.events
        if days < (self._plan["windows"] if self._plan else events.config.windows)[0]:
            return None
        return (
            f"The events in {events.source.path} end {days:,} days ago, at {shown(events.end)}, "
            "and the answers are as of then."
        )


class PixelFeatures(Features):
    def __init__(self, path: Path) -> None:
        from securesplit.core.inputs.canvas import Canvas

        stored = load_state(path, "pixel file")
        self._path: Path | str = path
        self._pixels: NDArray[np.uint8] = stored["pixels"].numpy()
        self.ids = stored["ids"]
        if "positions" in stored:
            self.canvas = Canvas.around(stored["positions"], stored["image"])

    def fit(self, rows: NDArray[Any]) -> State:
        import torch

        # One scale for all pixels: a scale for each would blow up the nearly blank borders.
        shades = np.arange(256)
        counts = torch.from_numpy(self._pixels[rows]).flatten().bincount(minlength=256).numpy()
        mean = np.average(shades, weights=counts)
        spread = np.sqrt(np.average((shades - mean) ** 2, weights=counts))
        return {"pixels": self._pixels.shape[1], "mean": float(mean), "spread": float(spread or 1)}

    def encode(self, preprocessing: State) -> NDArray[np.float32]:
        if preprocessing.get("pixels") != self._pixels.shape[1]:
            raise InputError(
                f"{self._path} does not hold the pixels that the model was trained on."
            )
        inputs = self._pixels.astype(np.float32)
        inputs -= preprocessing["mean"]
        inputs /= preprocessing["spread"]
        return inputs


def write_pixels(
    path: Path, ids: list[str], images: NDArray[np.uint8], positions: NDArray[np.int64]
) -> None:
    """Store these positions of each flattened height x width x channels image."""
    import torch

    pixels = torch.from_numpy(images.reshape(len(ids), -1).take(positions, axis=1))
    where = {"image": images.shape[1:], "positions": torch.from_numpy(positions)}
    save_state(path, "pixel file", {"ids": ids, "pixels": pixels, **where})


def read_features(
    config: TableConfig, id_setting: str = "--id", cutoffs: Mapping[str, float] | None = None
) -> Features:
    """`cutoffs` are by id, and matter to events alone."""
    if config.path and config.path.suffix == PIXELS_SUFFIX:
        return PixelFeatures(config.path)
    if isinstance(config, PartyConfig) and config.events:
        return read_events(config, id_setting, cutoffs)
    table = open_table(config, id_setting)
    if isinstance(config, PartyConfig) and config.images:
        from securesplit.core.inputs.image_column import ImageColumn

        return ImageColumn(table, config.images)
    return TableFeatures(table)


def read_events(
    config: PartyConfig, id_setting: str = "--id", cutoffs: Mapping[str, float] | None = None
) -> EventFeatures:
    assert config.events
    named = config.model_copy(update={"id": config.id or "id"})
    events = Events(open_table(named, id_setting, repeats=True), config.events)
    features = EventFeatures(events, None if cutoffs is None else events.cutoffs(cutoffs))
    if not features.ids:
        when = "the past" if cutoffs is None else "the time before its id's labels.time"
        raise InputError(f"{config} has no event in {when}. Check its ids and its times.")
    return features
