"""What a client is started with."""

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from securesplit.client.consent import SHAPES_DISCLOSURE, Consent, describe
from securesplit.client.folder import Design, Finished, Source
from securesplit.core.config.job import Device, Mode
from securesplit.core.config.model_names import Given
from securesplit.core.config.sides import PartyConfig
from securesplit.core.errors import InputError
from securesplit.core.files import append_line
from securesplit.core.inputs.features import Features, read_features
from securesplit.core.storage.run_folder import RunFolder
from securesplit.proto.messages import Welcome

D = TypeVar("D", bound=Design)


@dataclass(frozen=True)
class PartySettings:
    name: str
    own: PartyConfig
    """Its table, and its other keys."""
    folder: Path
    id_setting: str = "--id"
    serving: bool = False
    seed: int | None = None
    device: Device = "auto"
    consent: Consent = field(default_factory=Consent)
    record: bool = True
    """Whether to keep sent.jsonl, which is of no use when nothing leaves the process."""
    mode: Mode = "vertical"
    given_model: Given = None
    """In place of the one in `own`."""
    model_setting: str = "--model"
    dataset: Features | None = None
    """In place of a table."""

    @property
    def model(self) -> Given:
        return self.given_model or self.own.model

    @property
    def data_name(self) -> str:
        return "The data" if self.dataset else str(self.own)

    def features(self, cutoffs: Mapping[str, float] | None = None) -> Features:
        if self.dataset:
            return self.dataset.with_id_rules(self.own.normalize)
        return read_features(self.own, self.id_setting, cutoffs)

    def preview(self, welcome: Welcome) -> str:
        text = describe(welcome, bool(self.own.events), bool(self.model))
        may_be_asked = self.own.id_shapes and not (welcome.mode or welcome.serving)
        return f"{text} {SHAPES_DISCLOSURE}" if may_be_asked else text

    @property
    def label_setting(self) -> str:
        return self.id_setting.removesuffix("id") + "label"

    def source(self) -> Source:
        return Source(**{"id": "id"} | self.own.reading())

    def record_sent(self, what: str, **details: object) -> None:
        if self.record:
            time = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
            entry = {"format": 1, "time": time, "sent": what, **details}
            append_line(RunFolder(self.folder).sent, entry)

    def stored(self, kind: type[D]) -> D:
        """The folder's design or model, if it is this party's and of this mode."""
        stored = (Finished if issubclass(kind, Finished) else Design).load(self.folder)
        if stored.party != self.name:
            raise InputError(f"{self.folder} belongs to '{stored.party}'. Check --name and --out.")
        if stored.mode != self.mode:
            raise InputError(
                f"{self.folder} holds a run in the mode '{stored.mode}'. Check --mode and --out."
            )
        return kind.load(self.folder)

    def require_same_data(self, stored: str, fingerprint: str) -> None:
        if fingerprint != stored:
            raise InputError(
                f"{self.data_name} has changed since the run in {self.folder} began. Resume "
                "with the same file, or start a new run in another folder."
            )
