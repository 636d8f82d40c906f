"""Networks that the label holder trains without the parties, on the true labels."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from securesplit.core.models.networks import copy_of_weights
from securesplit.core.models.own import backward, learning, optimizer_for
from securesplit.core.seeds import derive_seed, generator
from securesplit.defenses import Batch
from securesplit.server.model import ServerModel
from securesplit.server.training.trainer import best_epochs, epoch_order
from securesplit.server.vertical.cohort import Cohort

# Over all epochs, since the parties are waiting for their goodbye.
_MOST_ROWS = 4_000_000
_PARTY_DROPOUT = 0.1


def train_locally(
    network: nn.Module,
    losses: tuple[Callable[[Tensor], Tensor], Callable[[], Tensor]],
    rows: int,
    joint: ServerModel,
    epochs: int,
    seed: int,
) -> None:
    """With early stopping. `losses` are that of some training rows, and that of validation."""
    settings = joint.job.train
    optimizer, steps = optimizer_for(network, settings.learning_rate), itertools.count()
    history, best = [], copy_of_weights(network)
    for epoch in range(min(epochs, math.ceil(_MOST_ROWS / rows))):
        for some in torch.from_numpy(epoch_order(seed, epoch, rows)).split(joint.design.batch_size):
            with learning(network, next(steps)):
                loss = losses[0](some)
            backward(network, loss)
            optimizer.step()
        with torch.no_grad():
            history.append(losses[1]().item())
        if not (stale := len(history) - best_epochs(history)):
            best = copy_of_weights(network)
        elif stale >= settings.patience:
            break
    network.load_state_dict(best)


def refit_top(model: ServerModel, cohort: Cohort, trained: Batch, held_out: Batch) -> None:
    """The parties' networks are finished now, so the top can learn from their last blocks and the
    true labels, through the chain as ever. Under label privacy it has seen only noisy ones."""
    trained, held_out = (model.chain.kept(batch, model.top) for batch in (trained, held_out))
    seed = derive_seed(model.design.seed, "refit")
    random = generator(seed)

    def loss(batch: Batch) -> Tensor:
        assert batch.rows is not None
        inputs = (batch.blocks, batch.present, batch.own)
        return cohort.true.take(batch.rows).loss(model.top(*inputs), model.top.amounts(*inputs))

    def with_gaps(rows: Tensor) -> Tensor:
        # So that it can go on answering without a party.
        batch = trained.take(rows.to(model.device))
        shown = torch.from_numpy(random.random(batch.present.shape) >= _PARTY_DROPOUT)
        return loss(replace(batch, present=batch.present & shown.to(model.device)))

    losses = (with_gaps, lambda: loss(held_out))
    train_locally(model.top, losses, len(trained), model, model.job.train.max_epochs, seed)
