"""From fresh embeddings of the finished model to a gate, and a last look at the history.

Tensors are parties x rows (x width).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from securesplit.core.models import TopModel
from securesplit.defenses.base import Batch, Setup
from securesplit.defenses.quorum import answers, gate, history, reference
from securesplit.defenses.quorum.blame import Charge
from securesplit.defenses.quorum.gaussians import Gaussians
from securesplit.defenses.quorum.reference import Reference
from securesplit.defenses.quorum.screen import RIDGE, Screen
from securesplit.defenses.quorum.stamps import find_stamp

_FITTED_ROWS = 8192
_TAINTED_LEAP = 1.5
_VOUCHED_LEAP = 0.5
_NOTICED_SHARE = 0.002
_REPLACING_MOVE = 3
_HARM_NATS = 0.02


@dataclass(frozen=True)
class Comparison:
    sound: Tensor
    """The fresh blocks that the history does not speak against."""
    vouched: Tensor
    """Those that it speaks for: they never leapt, and have moved little or along their line."""
    replaced: Tensor
    """The parties that have replaced most of their blocks."""
    harmful: Tensor
    """The parties without which the model fits its own training rows clearly better."""
    stamps: dict[int, Tensor]
    """By party, a block that it sent for many different rows."""
    withdrawn: list[Tensor]
    """By party, the rejected blocks that it no longer sends for their rows."""
    charges: list[Charge]


def fit_gate(trained: Batch, blocks: Tensor, sound: Tensor, setup: Setup) -> gate.Gate:
    """A gate without thresholds, from the sound ones among the training rows' fresh `blocks`."""
    assert trained.labels is not None
    part = slice(None, None, math.ceil(len(trained) / _FITTED_ROWS))
    blocks, labels, sound = blocks[:, part].contiguous(), trained.labels[part], sound[:, part]
    weights = reference.weigh_unlabelled(reference.from_median(blocks, sound))
    classes, tails = len(setup.classes), setup.format > 1
    fresh, _ = Reference.fit(blocks, labels, sound, weights, classes, gate.RIDGE, 3, tails)
    unset = torch.full((2, len(blocks), 1), math.nan, device=blocks.device)
    medians = fresh.screen.median.nan_to_num(0)
    no_stamps = torch.zeros_like(blocks[:, :1]), torch.full_like(medians[:, :1], -math.inf)
    return gate.Gate(fresh.gaussians, medians, unset, *no_stamps)


def hold_against_history(
    screen: Screen, trained: Batch, blocks: Tensor, top: TopModel
) -> Comparison:
    """Find the training blocks that the fresh `blocks` contradict."""
    present, labels = trained.present.T, trained.labels
    if screen.reference is None or trained.rows is None or labels is None:
        none = torch.zeros_like(present)
        return Comparison(present, none, none.any(1), none.any(1), {}, [], [])
    sent, seen, since = screen.history.recall(trained.rows)
    compared = seen & present
    # The fit rests on rows with two like blocks, so neither kind of lie can shape it.
    lengths = ((blocks - sent) @ screen.reference.gaussians.whiten).norm(dim=2)
    lengths = lengths.where(compared, math.nan)
    median = lengths.nanmedian(1, keepdim=True).values
    alike = lengths <= 2 * median
    classes = screen.reference.screen.median.shape[1]
    plain = Gaussians.fit(blocks, labels, alike.float(), classes, RIDGE)
    earlier = history.carry_over(sent, blocks, alike)

    then, now = (plain.from_class(plain.whitened(one), labels) for one in (earlier, blocks))
    usual = history.median(now, alike)
    moves = ((blocks - earlier) @ plain.whiten).norm(dim=2)
    leaps = history.leap_sizes(moves, then.minimum(now), usual, history.median(moves, compared))
    leaps = leaps.where(compared, 0)
    leaps = history.excuse_stretches(leaps, earlier - plain.centre, blocks - plain.centre)
    recanted = (leaps > history.CONTRADICTING_LEAP) & (then > now)
    remembered = labels.where(compared.any(0), -1)
    how = "lay far from their rows' blocks after training"
    charges = [(recanted, remembered, since, how)]

    views = (plain.whitened(one) / usual.exp().unsqueeze(2) for one in (sent, blocks))
    stamped = torch.stack([find_stamp(*party) for party in zip(*views, compared, strict=True)])
    since = screen.history.unchanged_since(trained.rows)
    how = "were one and the same, though not after training"
    charges.append((stamped, remembered, since, how))
    stamps = {party: sent[party, rows][0] for party, rows in enumerate(stamped) if rows.any()}

    tainted = (leaps > _TAINTED_LEAP) & (now > then)
    # A party that taints remembered rows taints the others too.
    taints = tainted.sum(1, keepdim=True) > _NOTICED_SHARE * compared.sum(1, keepdim=True)
    sound = present & ~tainted & (compared | ~taints)
    leapt = screen.history.leaps(trained.rows) > history.REJECTED_LEAP
    # Late in a long run, a tail still swings along its line from one epoch to the next.
    in_line = history.in_line(sent - plain.centre, blocks - plain.centre)
    vouched = compared & ~leapt & ((leaps < _VOUCHED_LEAP) | in_line & ~tainted)
    withdrawn = [one[rows] for one, rows in zip(earlier, compared & leapt & ~alike, strict=True)]

    # A large last step moves every block too, but it does not make them harmful.
    replaced = median[:, 0] > _REPLACING_MOVE * screen.reference.screen.median.mean(1).exp()
    harmful = _harmful(trained.take(slice(_FITTED_ROWS)), sound[:, :_FITTED_ROWS], top)
    return Comparison(sound, vouched, replaced & harmful, harmful, stamps, withdrawn, charges)


def _harmful(trained: Batch, sound: Tensor, top: TopModel) -> Tensor:
    harm = answers.harm(trained, sound.T, top)
    return harm.mean(0) > (5 * harm.std(0) / math.sqrt(len(harm))).clamp(min=_HARM_NATS)
