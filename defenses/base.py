"""What a defense is given, what it returns and when it is called."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from securesplit.core.config.job import Merge, Mode, ModelKind
from securesplit.core.models import TopModel
from securesplit.core.options import Options
from securesplit.core.storage import State

Status = Literal["corroborated", "dependent", "suspect", "partial", "unchecked"]


@dataclass(frozen=True)
class Setup:
    """The run as a defense knows it. `seed` is the defense's own, and secret from the parties."""

    parties: tuple[str, ...]
    classes: tuple[str, ...]
    width: int
    merge: Merge
    train_rows: int
    batch_size: int
    seed: int
    device: torch.device
    mode: Mode = "vertical"
    server_widths: tuple[int, ...] = ()
    """Outside the vertical mode: the layers of the server's half, from its input to its output."""
    learning_rate: float = 0.001
    kind: ModelKind = "network"
    stray: float = 0
    """Under label privacy, the chance that a label is replaced by a given other class."""
    finished: bool = False
    """Whether the model has been loaded to answer, and will not train."""
    format: int = 1
    """The job's. A defense keeps its behaviour under one format for good."""
    own_top: bool = False
    """Whether the top's `head` is the operator's own module, of which nothing is known."""


@dataclass(frozen=True)
class Batch:
    """Every party's embedding of the same rows, after the join.

    Outside the vertical mode it is one batch from each client whose turn it is, one below the
    other. A row then has a single block, and `rows` counts within its client.
    """

    blocks: Tensor
    """Float, rows x parties x width."""
    present: Tensor
    """Bool, rows x parties: false where a party was absent or an earlier link rejected it."""
    own: Tensor
    """Float, rows x n: the label holder's own, trusted columns; n may be 0."""
    rows: Tensor | None = None
    """Each row's number in the run; None at prediction time."""
    labels: Tensor | None = None
    """Class indices; None at prediction time."""
    step: int = 0
    epoch: int = 0
    clients: Tensor | None = None
    """Outside the vertical mode: each row's client, by its place in `Setup.parties`."""
    noisy: Tensor | None = None
    """A score model in training: the labels as the parties got them, under label privacy."""
    truth: Tensor | None = None
    """A network's training rows in `calibrate`, under label privacy: the true labels. Nothing
    that a party can notice, such as its exclusion, may depend on them."""

    def __len__(self) -> int:
        return len(self.blocks)

    def take(self, index: Tensor | slice) -> Self:
        return replace(
            self,
            blocks=self.blocks[index],
            present=self.present[index],
            own=self.own[index],
            rows=None if self.rows is None else self.rows[index],
            labels=None if self.labels is None else self.labels[index],
            clients=None if self.clients is None else self.clients[index],
            noisy=None if self.noisy is None else self.noisy[index],
            truth=None if self.truth is None else self.truth[index],
        )


@dataclass(frozen=True)
class Round:
    """One half's weights at the end of a round, each model's as one vector."""

    clients: tuple[str, ...]
    start: Tensor
    trained: Tensor
    """Clients x weights."""
    rows: Tensor
    """How many training rows each client says that it has."""
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors in a vector."""
    step: int
    half: Literal["server", "clients"] = "server"
    fisher: Tensor | None = None
    """Clients x weights, for the aggregator `fdcr`: each weight's mean squared gradient."""


@dataclass(frozen=True)
class Verdict:
    """One defense's judgement of a batch. Masks and scores are rows x parties."""

    keep: Tensor
    """False rejects a block. In training, a row with no block left is left out of the loss."""
    scores: Tensor | None = None
    blocks: Tensor | None = None
    """Changed embeddings, to be used in place of the batch's."""
    skipped: str | None = None
    """Why the batch was not assessed, if it was not."""
    hide: Tensor | None = None
    """Training: blocks that the top model does not see this step, though they are not rejected."""
    exclude: tuple[str, ...] = ()
    """Training: parties to put out of the run from now on."""
    events: list[dict[str, Any]] = field(default_factory=list)
    """Training: entries for the audit log, each with an `event` key."""
    logits: Tensor | None = None
    """Prediction: answers to be used in place of the top model's on the kept blocks."""
    statuses: list[Status] | None = None
    """Prediction: one status a row."""
    concerned: Tensor | None = None
    """Prediction: the parties that each row's status is about."""
    refit: bool = False
    """Calibration: have a network's top trained further, on the fresh blocks that `guard` keeps."""


class Defense:
    """A link in the interceptor chain. Override the hooks that you need.

    Each training step calls `inspect`, `penalty`, `outgoing` and `settle`, and each epoch `vet`;
    `calibrate` follows the last step, and `guard` judges every prediction after that. A resumed
    run must take the same decisions, so keep everything in `state` and draw from
    `generator(setup.seed, batch.step)`. The other modes call `inspect`, `outgoing`, `findings`
    and the hooks that name them. A score model has one step, with no `penalty` or `outgoing`.
    """

    modes: ClassVar[tuple[str, ...]] = ("vertical",)
    kinds: ClassVar[tuple[str, ...]] = ("network", "scores")
    options_type: ClassVar[type[Options]] = Options

    @classmethod
    def for_kind(cls, kind: ModelKind) -> type["Defense"]:
        """The class that stands for this defense in that kind of model."""
        return cls

    def __init__(self, options: Any, setup: Setup) -> None:
        self.options = options
        self.setup = setup

    def warm_up(self) -> None:
        """Do slow imports, loading and compilation. Every instance gets this call first."""

    def inspect(self, batch: Batch) -> Verdict:
        """Judge a training batch. Its blocks carry no gradient."""
        return Verdict(keep=batch.present)

    def penalty(self, batch: Batch, top: TopModel, logits: Tensor) -> Tensor | None:
        """A term to add to the loss. Here the blocks carry a gradient, and `present` is the
        chain's keep mask; `logits` are the step's own, with hidden blocks left out."""
        return None

    def outgoing(self, batch: Batch, gradients: Tensor) -> Tensor:
        """The gradients to send, rows x parties x width; `present` marks the blocks used."""
        return gradients

    def settle(self) -> None:
        """A vertical network: the step's gradients have left, and the parties are computing. Do
        here what only later steps need. It comes before the next `inspect`, `vet` or `state`."""

    def client_penalty(self, batch: Batch, half: nn.Module) -> Tensor | None:
        """Splitfed: a term for the loss of one client's copy of the server's half. `batch` is
        that client's, and `present` is the chain's keep mask."""
        return None

    def client_offsets(self, batch: Batch) -> Tensor | None:
        """Splitfed: for each class, a term to add to the logits in the loss of that copy."""
        return None

    def distrusted(self) -> set[str]:
        """Splitfed: the clients whose two halves to leave out of the round that is ending. It
        changes no state."""
        return set()

    def aggregate(self, round_: Round) -> Tensor | None:
        """Splitfed: the weights to go on from, in place of the mean. The main server calls it for
        its half, and the fed server calls an instance of its own for the clients'."""
        return None

    def review(self, round_: Round) -> int:
        """U-shaped: how many turns to go back after this one; fewer than there are clients."""
        return 0

    def vet(self, validation: Batch, top: TopModel) -> Verdict:
        """Judge the validation rows, whose loss decides when to stop. It changes no state."""
        return Verdict(keep=validation.present)

    def keep_best(self) -> None:
        """Early stopping will go back to this epoch's weights, unless this is called again."""

    def calibrate(self, trained: Batch, held_out: Batch, top: TopModel) -> Verdict | None:
        """See the finished model, with fresh embeddings of training and validation rows. Of a
        verdict, `events`, `exclude` and `refit` count."""
        return None

    def guard(self, batch: Batch, top: TopModel) -> Verdict:
        """Judge rows to be predicted. A row's verdict must not depend on the other rows."""
        return Verdict(keep=batch.present)

    def evaluate(self, test: Batch, top: TopModel) -> dict[str, Any]:
        """Fields for result.json that need a whole set of rows, which may come without labels.
        They replace those of `findings`. It changes no state."""
        return {}

    def findings(self) -> dict[str, Any]:
        """Fields for result.json, such as `blamed`."""
        return {}

    def state(self) -> State:
        return {}

    def load_state(self, state: State) -> None:
        """Take up what `state` returned; its tensors arrive on the CPU."""
