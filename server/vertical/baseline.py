"""What the label holder could do without partners, which is what they have to beat.

Hiding the partners from the joint model would flatter them: it has never had to do without.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from securesplit.core.inputs.tabular import codes_in
from securesplit.core.models.additive import AdditiveTop
from securesplit.core.models.networks import bottom_model, start_at_prior
from securesplit.core.scores.objective import Objective
from securesplit.core.seeds import derive_seed
from securesplit.defenses import Batch
from securesplit.server.model import ServerModel
from securesplit.server.vertical.cohort import Cohort
from securesplit.server.vertical.local_training import train_locally
from securesplit.server.vertical.score_trainer import fit_top

# For some of the run's rows: their logits, and for regression their amounts.
Outputs = Callable[[Tensor], tuple[Tensor, Tensor | None]]


def alone(joint: ServerModel, cohort: Cohort, epochs: int) -> Outputs:
    """The same kind of model on `cohort.own`. With no such columns, the average for everyone."""
    if not cohort.own.shape[1]:
        train = cohort.true.take(slice(len(cohort.train)))
        prior = train.labels.bincount(train.weights, cohort.strata).log()
        return lambda rows: (
            prior.repeat(len(rows), 1),
            None if train.amounts is None else train.amounts.new_zeros(len(rows)),
        )
    if joint.job.scores:
        return score_alone(joint, cohort)
    return network_alone(joint, cohort, epochs, codes_in(joint.design.own))


def score_alone(joint: ServerModel, cohort: Cohort) -> Outputs:
    """`cohort.own` holds the scores."""
    top, own = AdditiveTop(1, Objective(len(cohort.classes))).to(joint.device), cohort.own
    nobody = torch.zeros(len(own), 1, dtype=torch.bool, device=joint.device)
    every = Batch(own[:, None], nobody, own, torch.arange(len(own), device=joint.device))
    fit_top(top, every.take(slice(len(cohort.train))), cohort, None, joint.design.seed)

    def outputs(rows: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = (every.blocks[rows], nobody[rows], own[rows])
        return top(*inputs), top.amounts(*inputs)

    return outputs


def uncapped(joint: ServerModel, cohort: Cohort, trained: Batch, *others: Batch) -> Outputs:
    """A score model's top without `decision.max_influence`, for the rows of `others`."""
    top = AdditiveTop(len(joint.parties), Objective(len(cohort.classes))).to(joint.device)
    fit_top(top, trained, cohort, None, joint.design.seed)
    unseen = [
        torch.cat(parts)
        for parts in zip(*((b.blocks, b.present, b.own) for b in others), strict=True)
    ]

    def outputs(rows: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = [part[rows - len(cohort.train)] for part in unseen]
        return top(*inputs), top.amounts(*inputs)

    return outputs


def network_alone(
    joint: ServerModel, cohort: Cohort, epochs: int, codes: Mapping[int | range, int] = {}
) -> Outputs:
    """The same layers, trained for at most `epochs`."""
    layers, true, count = joint.job.model, cohort.true, len(cohort.train)
    seed, classes = derive_seed(joint.design.seed, "alone"), cohort.strata
    hidden = [*layers.bottom, layers.embedding, *layers.top_layers]
    width = classes + (true.amounts is not None)
    network = bottom_model(cohort.own.shape[1], hidden, width, seed, codes).to(joint.device)
    if true.amounts is None:
        start_at_prior(network, true.labels[:count].bincount(minlength=classes))

    def outputs(rows: Tensor) -> tuple[Tensor, Tensor | None]:
        values = network(cohort.own[rows])
        return values[:, :classes], None if true.amounts is None else values[:, classes]

    def loss(rows: Tensor) -> Tensor:
        return true.take(rows).loss(*outputs(rows))

    validation = torch.from_numpy(cohort.validation)
    train_locally(network, (loss, lambda: loss(validation)), count, joint, epochs, seed)
    return outputs
