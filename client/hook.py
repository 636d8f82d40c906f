"""The point at which a client's behaviour can be replaced. As it stands, it is honest."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from securesplit.core.storage import State

if TYPE_CHECKING:
    from torch import Tensor, nn

    from securesplit.core.inputs.canvas import Canvas
    from securesplit.core.models.optimizer import Adam


@dataclass(frozen=True)
class Seat:
    """All that a party has. Rows are positions in `ids` and `features`."""

    name: str
    run_id: str
    ids: list[str]
    features: Tensor
    train_rows: Tensor
    """In the order of their ids. Empty when serving."""
    bottom: nn.Module
    optimizer: Adam
    learning_rate: float
    """The job's, whatever the optimizer has been set to since."""
    seed: int
    folder: Path
    canvas: Canvas | None = None
    """Where the features lie in an image; None for a table."""
    labels: Tensor | None = None
    """Each row's place in `classes`, in the modes in which a client has labels."""
    classes: tuple[str, ...] = ()
    scores: Callable[[Tensor], Tensor] | None = None
    """In a score model, the honest scores of some rows. `bottom` is then empty."""
    tail: nn.Module | None = None
    """When U-shaped, the layers after the server's. `bottom` is the head."""


class Hook:
    """Produces a party's embeddings. `begin` comes first, and again after every restore."""

    kinds: ClassVar[tuple[str, ...]] = ("network", "scores")
    seat: Seat

    def begin(self, seat: Seat) -> None:
        self.seat = seat

    def inputs(self, rows: Tensor) -> Tensor:
        features = self.seat.features
        return features.index_select(0, rows.to(features.device))

    def embed(self, rows: Tensor) -> Tensor:
        """The honest embedding, rows x width."""
        if self.seat.scores:
            return self.seat.scores(rows)
        embedding: Tensor = self.seat.bottom(self.inputs(rows))
        return embedding

    def train(self, rows: Tensor, step: int, epoch: int) -> Tensor:
        """What to send for a training step; its gradient flows back through it. Epochs count
        from 0."""
        return self.embed(rows)

    def observe(self, rows: Tensor, gradient: Tensor) -> None:
        """Vertical: see the gradient for the last `train`, before it is applied."""

    def learn(self, rows: Tensor, targets: Tensor) -> None:
        """Score models: see the training rows' targets, once the honest score is fitted."""

    def evaluate(self, rows: Tensor) -> Tensor:
        """What to send for validation, calibration and test rows."""
        return self.embed(rows)

    def serve(self, rows: Tensor) -> Tensor:
        """What to send for a prediction request on a finished model."""
        return self.embed(rows)

    def listed(self) -> list[str]:
        """Vertical: the id to list for each row when serving. The server asks for no others."""
        return self.seat.ids

    def labels(self, rows: Tensor) -> Tensor:
        """Splitfed and U-shaped: the labels to train the last `train`'s rows with."""
        assert self.seat.labels is not None
        return self.seat.labels[rows]

    def slope(self, kept: Tensor, output: Tensor, slope: Tensor) -> Tensor:
        """U-shaped: the gradient to send for the backbone's `output`, given the loss's own.
        `kept` marks the rows of the last `train` that the server has answered for."""
        return slope

    def submit(self, trained: Tensor, received: Tensor, step: int) -> Tensor:
        """Splitfed and U-shaped: the weights to hand on at the end of a round, as one vector."""
        return trained

    def try_model(self, model: nn.Module, test_rows: Tensor) -> None:
        """Splitfed and U-shaped, in place of `finish`: see the whole finished model."""

    def finish(self) -> None:
        """Training is over and the weights are final; the model is saved next."""

    def state(self) -> State:
        """Kept in every checkpoint and with the finished model."""
        return {}

    def load_state(self, state: State) -> None:
        """Take up what `state` returned, straight after `begin`. Tensors arrive on the CPU."""
