"""What a party's model does, whatever its kind: from its design to the finished file.

It takes and gives NumPy arrays, so that an honest partner of a score model needs no PyTorch.
"""

import copy
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from securesplit.client.consent import ConsentError
from securesplit.client.folder import Design, Finished, Source
from securesplit.client.hook import Hook
from securesplit.client.privacy import inputs as capped_inputs
from securesplit.client.privacy.cap import Caps, Measures
from securesplit.client.vertical.matched import Matches, StoredRows
from securesplit.core.config.job import Device, ModelKind
from securesplit.core.config.model_names import Builder
from securesplit.core.inputs.features import EventFeatures, Features, TableFeatures
from securesplit.core.inputs.profile import Profile
from securesplit.core.inputs.tabular import TableEncoder, style_for
from securesplit.core.scores.objective import Ints
from securesplit.core.storage import State
from securesplit.proto.capabilities import PATCHES, SCORES
from securesplit.proto.messages import Welcome

log = logging.getLogger(__name__)

Block = NDArray[np.float32]


class PartyDesign(Design):
    kind: ModelKind = "network"
    model: str = ""
    """The name of the party's own, which only `stored_builder` may follow."""
    architecture: str = ""
    hidden: tuple[int, ...]
    embedding: int
    learning_rate: float
    train_rows: StoredRows
    preprocessing: State
    patches: State = Field({})
    """What the architecture of that name has fitted."""
    fingerprint: str = ""
    matches: Matches = Matches()
    cutoffs: StoredRows | None = None
    """Those of a table of events, for each of its ids."""
    caps: dict[str, float] = Field({})
    measures: Measures | None = None
    """What meets the caps. A score has them only once it is fitted."""


class FinishedParty(Finished, PartyDesign):
    source: Source
    weights: dict[str, Any]
    hook: Any
    profile: Profile | None = None
    explained: bool = False


def kind_of(welcome: Welcome) -> ModelKind:
    return "scores" if SCORES in welcome.requires else "network"


def new_design(
    name: str,
    welcome: Welcome,
    features: Features,
    train_rows: Ints,
    seed: int,
    caps: Caps,
    builder: Builder | None = None,
) -> PartyDesign:
    rows = np.array(sorted(np.unique(train_rows).tolist(), key=features.ids.__getitem__))
    kind, model = kind_of(welcome), builder.name if builder else ""
    own: dict[str, Any] = {
        "party": name,
        "seed": seed,
        "train_rows": rows,
        "kind": kind,
        "model": model,
    }
    if isinstance(features, TableFeatures):
        # A release without caps refuses the newer style, and so never serves without the noise.
        style = style_for("network" if builder else kind, 2 if caps else welcome.job_format)
        fitted = features.fit(rows, style)
        own |= {"preprocessing": fitted, "caps": caps}
        own["cutoffs"] = features.cutoffs if isinstance(features, EventFeatures) else None
        if caps and kind == "network":
            measures = capped_inputs.plan(features.table, fitted["table"], rows, seed, caps)
            log.info("The client caps its exposure. %s", " ".join(measures.described()))
            own["measures"] = measures
    elif kind == "network" or builder:
        own["preprocessing"] = features.fit(rows)
        if welcome.architecture == PATCHES and features.canvas and not builder:
            own["patches"] = features.fit_patches(own["preprocessing"], rows, seed)
    else:
        raise ConsentError(
            "This party holds images, and scores need a table. Have model.kind set to 'network'."
        )
    asked = ("run_id", "architecture", "hidden", "embedding", "learning_rate")
    return PartyDesign(**own, **{key: getattr(welcome, key) for key in asked})


class Sender:
    """Gives the blocks that a party sends: here the honest ones, and in `HookSender` a hook's.
    Each method stands for the one of that name in `Hook`."""

    def __init__(self, ids: list[str], honest: Callable[[Ints], Block]) -> None:
        self._ids, self._honest = ids, honest

    def train(self, rows: Ints, step: int, epoch: int) -> Block:
        return self._honest(rows)

    def evaluate(self, rows: Ints) -> Block:
        return self._honest(rows)

    def serve(self, rows: Ints) -> Block:
        return self._honest(rows)

    def learn(self, rows: Ints, targets: Block) -> None:
        pass

    def listed(self) -> list[str]:
        return self._ids

    def finish(self) -> None:
        pass

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:
        pass


class PartyModel(ABC):
    sender: Sender

    def __init__(
        self,
        design: PartyDesign,
        features: Features,
        hook: Hook,
        folder: Path,
        device: Device = "cpu",
        builder: Builder | None = None,
    ) -> None:
        if design.kind not in hook.kinds:
            raise ConsentError(f"This client's attack cannot serve model.kind '{design.kind}'.")
        self.design, self.hook, self.device = design, hook, device
        self.folder, self.builder, self.measures = folder, builder, design.measures
        self.explained = False
        """Whether it has named columns as reasons."""
        self._encode(features)
        self._reset()

    def _encode(self, features: Features) -> None:
        design, self.features = self.design, features
        inputs = features.encode(design.preprocessing)
        self.fingerprint = features.fingerprint(inputs)
        if self.measures and design.kind == "network":
            encoder = TableEncoder.from_state(design.preprocessing["table"])
            capped_inputs.apply(self.measures, inputs, encoder, features.ids, design.seed)
        self.inputs = inputs

    def on(self, features: Features) -> Self:
        """The finished, honest model for other rows. It shares this one's weights."""
        other = copy.copy(self)
        other.hook = Hook()
        other._encode(features)
        other._follow_inputs()
        return other

    @abstractmethod
    def _follow_inputs(self) -> None:
        """Make a new `sender`, and whatever else goes by the rows of `inputs`."""

    @abstractmethod
    def _reset(self) -> None:
        """Go back to before training."""

    @abstractmethod
    def weights(self) -> dict[str, Any]:
        """All that the finished model needs."""

    @abstractmethod
    def state(self) -> State: ...

    @abstractmethod
    def load_state(self, state: State) -> None:
        """Take up a checkpoint, or the fields of a finished model."""

    @abstractmethod
    def all_sent(self, rows: Ints) -> tuple[Any, str]:
        """What the operator has had of these rows, the finished model's blocks first, and what
        that is in words."""

    @abstractmethod
    def audited_rows(self) -> int:
        """For how many rows `all_sent` takes a few seconds."""

    def is_finite(self) -> bool:
        return True

    def save_design(self) -> None:
        now = self.design
        before = PartyDesign.find(self.folder) if now.caps else None
        # With events, other cut-offs make the same row numbers stand for other people.
        if before and not (
            (before.kind, before.fingerprint) == (now.kind, self.fingerprint)
            and np.array_equal(before.train_rows, now.train_rows)
        ):
            raise ConsentError(
                "This client caps its exposure, and the server wants to start again with other "
                "rows or another kind of model. Start a new run in new folders."
            )
        now.model_copy(update={"fingerprint": self.fingerprint}).save(self.folder)

    def save_model(self, source: Source) -> None:
        self.sender.finish()
        design = dict(self.design) | {"train_rows": np.empty(0, np.int64)}
        del design["matches"], design["cutoffs"]
        design |= {"measures": self.measures, "explained": self.explained}
        weights, hook = self.weights(), self.sender.state()
        if isinstance(self.features, TableFeatures):
            fitted = self.design.preprocessing["table"], self.design.train_rows
            design["profile"] = Profile.of(self.features.table, *fitted)
        FinishedParty(**design, source=source, weights=weights, hook=hook).save(self.folder)


class GradientModel(PartyModel):
    """One that learns step by step, from the server's gradients."""

    @abstractmethod
    def learn(self, rows: Ints, gradient: Block) -> None:
        """Apply the gradient of the block that `sender.train` gave last."""

    @abstractmethod
    def keep_best(self) -> None: ...

    @abstractmethod
    def use_best(self) -> None: ...
