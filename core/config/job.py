"""The job file's keys, their defaults and their limits."""

import datetime
import itertools
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, TypeAdapter, field_validator, model_validator

from securesplit.core import limits
from securesplit.core.config.decision import DecisionConfig, PrivacyConfig
from securesplit.core.config.formats import NEWEST, with_defaults
from securesplit.core.config.model_names import checked_name
from securesplit.core.config.read_options import Words
from securesplit.core.config.sides import CellValue, LabelsConfig, PartyConfig
from securesplit.core.ids.rules import checked_rules
from securesplit.core.options import Options

Mode = Literal["vertical", "splitfed", "u-shaped"]
ModelKind = Literal["network", "scores"]
Merge = Literal["concat", "mean", "max", "min", "median"]
Device = Literal["cpu", "cuda", "auto"]
Matching = Literal["private", "plain"]
Layers = Annotated[
    tuple[Annotated[int, Field(ge=1, le=limits.LAYER_WIDTH)], ...], Field(max_length=limits.LAYERS)
]
_TOP = (128, 64)
Seconds = Annotated[float, Field(gt=0, le=limits.SECONDS)]

# What `predict --data NAME=FILE` calls the label holder's own columns.
LABEL_HOLDER = "labels"
FED_SERVER = "fed-server"
NO_SERVING = (
    "Only a vertical model is served. In the other modes each client holds the whole model: use "
    "`securesplit predict DIR --data NAME=FILE` on its folder."
)

_VERTICAL_KEYS = (
    *("labels", "join", "matching", "model.merge", "dataset.overlap", "train.wire_bits"),
    *("train.participation", "train.test_column", "train.test_value", "train.test_from"),
    *("model.kind", "train.stratify", "privacy", "decision", "serving"),
)
_NETWORK_KEYS = (
    *("model.embedding", "model.merge", "model.architecture", "model.bottom", "model.top"),
    *("train.epochs", "train.max_epochs", "train.patience", "train.batch_size"),
    *("train.learning_rate", "train.wire_bits", "train.participation"),
)


class DatasetConfig(Options):
    name: Literal["digits", "mnist", "fashion-mnist", "cifar10", "cinic10", "imagenette", "folder"]
    root: Path | None = None
    parties: int = Field(4, ge=1, le=limits.PARTIES)
    partition: Literal["random", "strips", "dirichlet"] = "random"
    alpha: float = Field(0.5, ge=0.001, le=1e6)
    overlap: float = Field(0, ge=0, le=1)
    image_size: int = Field(32, ge=1, le=512)


class ModelConfig(Options):
    kind: ModelKind = "network"
    embedding: int = Field(32, ge=1, le=limits.EMBEDDING_WIDTH)
    merge: Merge = "concat"
    architecture: Literal["dense", "patches", "conv", "vgg19"] = "dense"
    bottom: Layers = (256, 128, 64)
    top: Layers | str = _TOP

    @field_validator("top", mode="wrap")
    @classmethod
    def _layers_or_a_name(cls, value: Any, _: object) -> Any:
        """One at a time, so that an error speaks of the one that was meant."""
        is_name = isinstance(value, str)
        return checked_name(value) if is_name else TypeAdapter(Layers).validate_python(value)

    @property
    def own_top(self) -> str | None:
        return self.top if isinstance(self.top, str) else None

    @property
    def top_layers(self) -> tuple[int, ...]:
        """Beside an own top, the defaults serve the networks that it is compared with."""
        return _TOP if isinstance(self.top, str) else self.top

    @model_validator(mode="after")
    def _fits_in_memory(self) -> Self:
        widths = (*self.bottom, self.embedding)
        if sum(one * other for one, other in itertools.pairwise(widths)) > limits.WEIGHTS:
            raise ValueError(
                f"the bottom has over {limits.WEIGHTS:,} weights. Shrink model.bottom."
            )
        return self


class TrainConfig(Options):
    epochs: int | None = Field(None, ge=1, le=limits.EPOCHS)
    max_epochs: int = Field(200, ge=1, le=limits.EPOCHS)
    patience: int = Field(8, ge=1)
    batch_size: int | None = Field(None, ge=1, le=limits.BATCH_ROWS)
    learning_rate: float = Field(0.001, gt=0, le=1e30)
    round_steps: int | None = Field(None, ge=1)
    wire_bits: Literal[32, 16, 8] = 32
    participation: float = Field(1, gt=0, le=1)
    validation_fraction: float = Field(0.1, gt=0, lt=1)
    test_fraction: float = Field(0.2, gt=0, lt=1)
    stratify: bool = True
    test_column: str | None = None
    test_value: CellValue = "test"
    test_from: datetime.date | None = None
    seed: int = Field(0, ge=0)

    @model_validator(mode="after")
    def _date_has_a_column(self) -> Self:
        if self.test_from and not self.test_column:
            raise ValueError("test_from needs the date column's name. Set train.test_column.")
        return self


class RecoveryConfig(Options):
    policy: Literal["wait", "continue", "stop"] = "wait"
    connect_seconds: Seconds = 600
    step_seconds: Seconds = 120
    serve_seconds: Seconds = 10
    wait_seconds: Seconds = 300
    checkpoint_steps: int = Field(500, ge=1)
    max_faults: int = Field(10, ge=0)


class ServingConfig(Options):
    monitor: bool = True
    log: bool = False
    log_days: int = Field(730, ge=1, le=36_500)
    without_partners: bool = False
    blind: bool = False
    reveal_ids_to: Words = ()

    @model_validator(mode="after")
    def _blind_reveals_nothing(self) -> Self:
        if self.blind and self.reveal_ids_to:
            raise ValueError("blind serving shows no partner an id. Remove blind or reveal_ids_to.")
        return self


class PluginConfig(Options):
    """A defense or an attack: its name, and options that its own class checks."""

    model_config = ConfigDict(extra="allow")
    name: str

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @property
    def options(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


class AttackConfig(PluginConfig):
    parties: tuple[str, ...] = Field(min_length=1)


class Job(Options):
    format: Literal[1, 2] = 1
    mode: Mode = "vertical"
    labels: LabelsConfig | None = None
    parties: dict[str, PartyConfig] = Field({}, max_length=limits.PARTIES)
    dataset: DatasetConfig | None = None
    join: Literal["all", "any"] = "all"
    matching: Matching | None = None
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    privacy: PrivacyConfig = PrivacyConfig()
    decision: DecisionConfig = DecisionConfig()
    device: Device = "auto"
    defenses: tuple[PluginConfig, ...] = (
        PluginConfig(name="quorum"),
        PluginConfig(name="label-protection"),
    )
    recovery: RecoveryConfig = RecoveryConfig()
    serving: ServingConfig = ServingConfig()
    attack: AttackConfig | None = None

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_the_format(cls, values: Any) -> Any:
        return with_defaults(values) if isinstance(values, dict) else values

    @field_validator("format", mode="before")
    @classmethod
    def _known_format(cls, value: Any) -> Any:
        if isinstance(value, int) and value > NEWEST:
            raise ValueError(f"this version reads up to format {NEWEST}. Upgrade SecureSplit.")
        return value

    @model_validator(mode="after")
    def _keys_fit_the_model(self) -> Self:
        if self.train.stratify and self.privacy.label_epsilon and not self.horizontal:
            raise ValueError(
                "a stratified split depends on the labels, which label privacy rules out. Remove "
                "train.stratify, or set privacy.label_epsilon to null."
            )
        if self.decision.max_influence and not self.scores:
            raise ValueError("decision.max_influence is for score models. Set model.kind: scores.")
        if self.serving.blind and not (self.scores or self.horizontal):
            raise ValueError("serving.blind is for score models. Set model.kind: scores.")
        if self.model.own_top and self.horizontal:
            raise ValueError(
                "an own top is for the vertical mode. Give model.top a list of widths."
            )
        if self.model.own_top and self.scores:
            raise ValueError("a score model's top is a sum. Remove model.top, or set model.kind.")
        if self.scores and self.dataset:
            raise ValueError("a score model needs tables, not images. Set model.kind: network.")
        return self

    @model_validator(mode="after")
    def _keys_fit_the_mode(self) -> Self:
        if self.mode == "vertical":
            labels = [f"parties.{name}.label" for name, one in self.parties.items() if one.label]
            wrong, partition = [*labels, *filter(self._is_set, ["train.round_steps"])], "dirichlet"
        else:
            own = [f"parties.{n}.max_exposure" for n, p in self.parties.items() if p.max_exposure]
            own += [f"parties.{n}.events" for n, p in self.parties.items() if p.events]
            own += [f"parties.{n}.model" for n, p in self.parties.items() if p.model]
            own += [f"parties.{n}.normalize" for n, p in self.parties.items() if p.normalize]
            wrong, partition = [*own, *filter(self._is_set, _VERTICAL_KEYS)], "strips"
        if wrong:
            raise ValueError(
                f"the mode '{self.mode}' has no '{wrong[0]}'. Remove it, or set 'mode'."
            )
        if self.dataset and self.dataset.partition == partition:
            raise ValueError(
                f"the mode '{self.mode}' has no partition '{partition}'. Use 'random'."
            )
        if self.dataset and self._is_set("dataset.alpha") and self.dataset.partition != "dirichlet":
            raise ValueError("dataset.alpha needs 'partition: dirichlet'. Set that, or remove it.")
        if self.mode == "splitfed" and FED_SERVER in self.parties:
            raise ValueError(f"'{FED_SERVER}' is the fed server's name. Rename the party.")
        if self.mode == "u-shaped" and not self.model.top:
            raise ValueError("the server's backbone has no layer. Give model.top one.")
        if self.horizontal and self.model.architecture == "patches":
            raise ValueError(
                "'patches' are each party's own, and these clients share one model. Use 'conv'."
            )
        if self.horizontal and (self.train.batch_size or 0) > limits.IDS_A_MESSAGE:
            raise ValueError(
                f"a client's batch has at most {limits.IDS_A_MESSAGE:,} rows. Lower it."
            )
        return self

    def _is_set(self, key: str) -> bool:
        group, _, name = key.rpartition(".")
        holder = getattr(self, group) if group else self
        return bool(holder and getattr(holder, name) != type(holder).model_fields[name].default)

    @field_validator("parties", mode="before")
    @classmethod
    def _parties_without_files(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {name: {} if party is None else party for name, party in value.items()}
        return value

    @field_validator("parties")
    @classmethod
    def _usable_names(cls, parties: dict[str, PartyConfig]) -> dict[str, PartyConfig]:
        for name in parties:
            if not limits.PARTY_NAME.fullmatch(name) or name == LABEL_HOLDER:
                raise ValueError(
                    f"'{name}' cannot be a party's name. Use up to 64 letters, digits, '-' and "
                    f"'_', starting with a letter or digit; '{LABEL_HOLDER}' is taken."
                )
        return parties

    @model_validator(mode="after")
    def _one_source_of_data(self) -> Self:
        if self.dataset and (self.labels or self.parties):
            raise ValueError("'dataset' replaces 'labels' and 'parties'. Keep one or the other.")
        if self.horizontal:
            if not (self.dataset or self.parties):
                raise ValueError("a job needs at least one of 'parties', or a 'dataset'.")
        elif not self.dataset and not (self.labels and self.parties):
            raise ValueError("a job needs 'labels' and at least one of 'parties', or a 'dataset'.")
        for name in self.attack.parties if self.attack else ():
            if name not in self.party_names:
                raise ValueError(
                    f"attack.parties names '{name}', which is not in the job. "
                    f"Choose from: {', '.join(self.party_names)}."
                )
        return self

    @model_validator(mode="after")
    def _a_step_fits_on_the_wire(self) -> Self:
        if (size := 4 * (self.train.batch_size or 1) * self.model.embedding) > limits.BLOCK_BYTES:
            raise ValueError(
                f"one step would send {size:,} bytes a party, and the ceiling is "
                f"{limits.BLOCK_BYTES:,}. Lower train.batch_size or model.embedding."
            )
        rows = max(self.train.batch_size or 1, limits.EVALUATION_ROWS)
        if (size := rows * sum(self.model.bottom)) > limits.ACTIVATIONS:
            raise ValueError(
                f"a party would hold {size:,} hidden values for {rows:,} rows, and the ceiling is "
                f"{limits.ACTIVATIONS:,}. Shrink model.bottom, or lower a larger train.batch_size."
            )
        return self

    @model_validator(mode="after")
    def _one_set_of_id_rules(self) -> Self:
        """Ids match only if both sides treat them alike, so what one side lists holds for all."""
        sides = {"labels": self.labels} | {f"parties.{n}": p for n, p in self.parties.items()}
        listed = {one.normalize: key for key, one in sides.items() if one and one.normalize}
        if len(listed) > 1:
            one, other, *_ = listed.values()
            # By kind, since two countries for phone numbers cannot both be had.
            every = {name.partition(":")[0]: name for rules in listed for name in rules}
            raise ValueError(
                f"{one} and {other} list different rules in 'normalize', and all sides must use "
                "the same. List them in one place, such as labels.normalize: "
                f"[{', '.join(checked_rules(every.values()))}]."
            )
        return self.with_id_rules(*listed) if listed else self

    @property
    def id_rules(self) -> tuple[str, ...]:
        return self.labels.normalize if self.labels else ()

    def with_id_rules(self, rules: tuple[str, ...]) -> Self:
        update = {"normalize": rules}
        parties = {name: one.model_copy(update=update) for name, one in self.parties.items()}
        labels = self.labels and self.labels.model_copy(update=update)
        return self.model_copy(update={"labels": labels, "parties": parties})

    @property
    def horizontal(self) -> bool:
        """Whether parties hold different people with their labels, and pass sealed weights."""
        return self.mode != "vertical"

    @property
    def scores(self) -> bool:
        return self.model.kind == "scores"

    @property
    def epsilon(self) -> float | None:
        """That of label privacy, once the labels have settled it."""
        return None if self.privacy.label_epsilon == "auto" else self.privacy.label_epsilon

    @property
    def unused_keys(self) -> list[str]:
        """Those that it sets, and that only a network has."""
        return [*filter(self._is_set, _NETWORK_KEYS)] if self.scores else []

    def updated(self, group: str, **values: Any) -> Self:
        return self.model_copy(update={group: getattr(self, group).model_copy(update=values)})

    def for_server(self) -> Self:
        """Without the attack and the parties' own keys. Of those it learns `reasons` anyway."""
        parties = {name: PartyConfig(reasons=one.reasons) for name, one in self.parties.items()}
        return self.model_copy(update={"attack": None, "parties": parties})

    @property
    def party_names(self) -> tuple[str, ...]:
        if self.dataset:
            return tuple(f"p{index}" for index in range(self.dataset.parties))
        return tuple(self.parties)

    @property
    def members(self) -> tuple[str, ...]:
        """All who dial the server."""
        return (*self.party_names, FED_SERVER) if self.mode == "splitfed" else self.party_names

    @property
    def id_matching(self) -> Matching:
        """Private unless chosen otherwise; a benchmark's ids are row numbers and hide nothing."""
        return self.matching or ("plain" if self.dataset else "private")
