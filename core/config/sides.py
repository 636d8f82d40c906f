"""The keys of the label holder and of a party, beyond those of any table."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from securesplit.core.config.events import EventsConfig, TimeUnit, Zone
from securesplit.core.config.formats import PIXELS_SUFFIX
from securesplit.core.config.model_names import ModelName, anchored
from securesplit.core.config.read_options import Words
from securesplit.core.config.table import IdColumns, TableConfig, id_names

Task = Literal["classification", "regression"]
# Among the caps on exposure, the columns that are not named.
EVERY_COLUMN = "*"


def _truth_as_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


# YAML reads a bare `true` as a truth value, and a cell holds the word.
CellValue = Annotated[str, BeforeValidator(_truth_as_text)]


class LabelsConfig(TableConfig):
    id: IdColumns
    column: str
    features: tuple[str, ...] = ()
    task: Task | Literal["auto"] = "classification"
    positive: CellValue | None = None
    weight: str | None = None
    group: Words = ()
    time: str | None = None
    time_unit: TimeUnit = "second"
    time_zone: Zone | None = None

    @model_validator(mode="after")
    def _features_are_not_the_answer(self) -> Self:
        for name in {*id_names(self.id), self.column} & set(self.features):
            raise ValueError(f"'{name}' is the id or the label. Take it out of labels.features.")
        for name in set(self.text) - set(self.features):
            raise ValueError(
                f"the model would not see the text '{name}'. Add it to labels.features."
            )
        return self

    @model_validator(mode="after")
    def _times_have_a_column(self) -> Self:
        if not self.time and (self.time_zone or self.time_unit != "second"):
            raise ValueError("time_unit and time_zone are those of a column. Set labels.time.")
        return self


class PartyConfig(TableConfig):
    label: str | None = None
    images: str | None = None
    reasons: bool = True
    live: bool = False
    events: EventsConfig | None = None
    id_shapes: bool = True
    max_exposure: dict[str, Annotated[float, Field(gt=0, le=1)]] = Field({})
    model: ModelName | None = None

    def anchored(self, folder: Path, name: str) -> Self:
        model = {"model": anchored(self.model, folder)} if self.model else {}
        return super().anchored(folder, name).model_copy(update=model)

    @field_validator("max_exposure", mode="before")
    @classmethod
    def _one_cap_for_all(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): cap for name, cap in value.items()}
        return {} if value is None else {EVERY_COLUMN: value}

    @model_validator(mode="after")
    def _images_or_columns(self) -> Self:
        if self.images and self.text:
            raise ValueError("a party has images or columns. Give 'text' to a second party.")
        if self.events and (self.images or self.text):
            raise ValueError(
                "events are reduced to numbers and categories. Give 'text' or 'images' to a "
                "second party, with one row for each id."
            )
        return self

    @property
    def has_images(self) -> bool:
        return bool(self.images or (self.path and self.path.suffix == PIXELS_SUFFIX))

    def reading(self) -> dict[str, Any]:
        own = self.model_dump(mode="json", include={"images", "events"}, exclude_none=True)
        return super().reading() | own
