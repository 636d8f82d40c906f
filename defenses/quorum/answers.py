"""Answers with parties left out: who an answer rests on, strict answers and certificates.

Masks are rows x parties.
"""

import itertools

import torch
from torch import Tensor, nn

from securesplit.core.models import TopModel
from securesplit.core.models.networks import only_kept
from securesplit.defenses.base import Batch

MIN_STRICT_PARTIES = 3
_AGREEMENT_WEIGHT = 4
_SPOILING_NATS = 0.02


def without_each(batch: Batch, keep: Tensor, top: TopModel) -> tuple[Tensor, Tensor]:
    """The logits, and those with each party left out in turn: rows x parties x classes."""
    _, parties, width = batch.blocks.shape
    if top.merge != "concat" or not isinstance(top.head, nn.Sequential):
        others = ~torch.eye(parties, dtype=torch.bool, device=keep.device)
        each = [top(batch.blocks, keep & mask, batch.own) for mask in others]
        return top(batch.blocks, keep, batch.own), torch.stack(each, 1)
    # The first layer is a sum over the parties, so leaving one out is a subtraction. That keeps
    # the cost linear in the parties.
    first, *rest = top.head
    weight, bias = first.parameters()
    merged = parties * width
    blocks = only_kept(batch.blocks, keep).transpose(0, 1)
    parts = blocks @ weight[:, :merged].T.unflatten(0, (parties, width))
    absent = weight[:, merged : merged + parties].T.unsqueeze(1)
    if not keep.all():
        parts = parts.where(keep.T.unsqueeze(2), absent)
    total = parts.sum(0, keepdim=True) + bias
    if top.own is not None:
        total = total + top.own(batch.own) @ weight[:, merged + parties :].T
    views = torch.cat([total, (absent - parts).add_(total)])
    for layer in rest:
        views = layer(views)
    return views[0], views[1:].transpose(0, 1)


def harm(batch: Batch, keep: Tensor, top: TopModel) -> Tensor:
    """Rows x parties: how much lower each row's loss is without that party."""
    assert batch.labels is not None
    logits, each = without_each(batch, keep, top)
    rows = torch.arange(len(batch), device=logits.device)
    fits = logits.log_softmax(1)[rows, batch.labels]
    return each.log_softmax(2)[rows, :, batch.labels] - fits[:, None]


def without_spoilers(batch: Batch, top: TopModel) -> Tensor:
    """The mask that leaves out, one at a time, each party without which the loss is clearly lower.

    However a party lies, it cannot then make the model look much worse than it is without it.
    """
    keep = batch.present.clone()
    while keep.any(0).sum() > 1:
        gain, party = harm(batch, keep, top).mean(0).where(keep.any(0), 0).max(0)
        if not gain > _SPOILING_NATS:
            break
        keep[:, party] = False
    return keep


def without_pairs(batch: Batch, keep: Tensor, top: TopModel) -> Tensor:
    """Log probabilities, rows x parties x parties x classes; the diagonal leaves out one party."""
    parties = range(keep.shape[1])
    views = {}
    for pair in itertools.combinations_with_replacement(parties, 2):
        left = keep.clone()
        left[:, list(pair)] = False
        # A view of nobody would vote for the commonest class.
        left = left.where(left.any(1, keepdim=True), keep)
        views[pair] = top(batch.blocks, left, batch.own).log_softmax(1)
    return torch.stack(
        [torch.stack([views[min(a, b), max(a, b)] for b in parties], 1) for a in parties], 1
    )


def strict_logits(pairs: Tensor) -> Tensor:
    """Double masking, from `without_pairs`.

    A party is cleared away if the answer without it holds under every second mask. If there is
    such a party, only such answers count. Each class then scores what it is sure of under the
    second masks, for the party whose removal suits it best. Every such score has a view without
    the liar in it, so a liar cannot raise it.
    """
    answers = pairs.argmax(3)
    holds = (answers == answers[:, :, :1]).all(2)
    counts = holds | ~holds.any(1, keepdim=True)
    assured = pairs.amin(2)
    return assured.masked_fill(~counts.unsqueeze(2), -torch.inf).amax(1)


def disagreement(batch: Batch, masked: Tensor, logits: Tensor) -> Tensor:
    """A loss that makes a view with two parties `masked` right, and like the step's own view.
    The more views agree, the more rows are certified."""
    assert batch.labels is not None
    one, other = masked.log_softmax(1), logits.log_softmax(1)
    divergence = ((one.exp() - other.exp()) * (one - other)).sum(1)
    error = torch.nn.functional.nll_loss(one, batch.labels, reduction="none")
    return (error + _AGREEMENT_WEIGHT * divergence)[batch.present.any(1)].mean()


def certified(pairs: Tensor, keep: Tensor) -> Tensor:
    """Rows whose strict answer no single party can change: every view gives the same one."""
    answers = pairs.argmax(3).flatten(1)
    return (answers == answers[:, :1]).all(1) & (keep.sum(1) >= MIN_STRICT_PARTIES)
