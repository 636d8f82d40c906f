"""The training-time checks, against a reference that follows the moving embeddings.

Tensors are parties x rows (x width).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from securesplit.core.storage import State
from securesplit.defenses.base import Batch, Setup
from securesplit.defenses.quorum import history, reference
from securesplit.defenses.quorum.gaussians import witnessed
from securesplit.defenses.quorum.reference import Reference
from securesplit.defenses.quorum.swaps import swap_leaps

RIDGE = 0.05
# Until then embeddings change too fast for one block of a row to be held against the next.
SETTLING_STEPS = 15
_STEADY_ROWS = 128
_SHIFT = 4
_SHIFT_ROWS = 24
_LONGEST_GAP_STEPS = 24
_LONGEST_GAP_ROWS = 20_000


@dataclass(frozen=True)
class Screened:
    failed: Tensor
    scores: Tensor
    contradictions: int
    shifted: Tensor
    """The parties most of whose blocks have just moved at once."""


class Screen:
    def __init__(self, setup: Setup, width: int) -> None:
        parties, device = len(setup.parties), setup.device
        self._classes = len(setup.classes)
        self._tails = self._swaps = setup.format > 1
        size = max(1, min(setup.train_rows, max(3072, min(40 * self._classes, 16_384))))
        self._longest_gap = max(1, min(_LONGEST_GAP_STEPS, _LONGEST_GAP_ROWS // setup.batch_size))
        # A small table's fit is cheap, and soon stale: its first epochs take a few steps each.
        self._haste = 20 if self._tails and size < reference.FEW_ROWS else 6
        self._window = {
            "blocks": torch.zeros(parties, size, width, device=device),
            "labels": torch.zeros(size, dtype=torch.long, device=device),
            "usable": torch.zeros(parties, size, dtype=torch.bool, device=device),
            "weights": torch.zeros(parties, size, device=device),
        }
        self._staleness = torch.zeros(2, parties, 1, device=device)
        self._pace = torch.full((parties,), math.nan, device=device)
        self._seen = 0
        self._steps = 0
        self._next_fit = 0
        self.reference: Reference | None = None
        self.history = history.History(setup, width)
        self._to_learn: list[Callable[[], None]] = []

    @torch.inference_mode()
    def check(self, batch: Batch, blocks: Tensor, blamed: Tensor) -> Screened | None:
        """Judge a batch, which `settle` learns from. None while there are too few rows for a
        reference."""
        self.settle()
        present, labels, rows = batch.present.T.contiguous(), batch.labels, batch.rows
        assert labels is not None
        self._steps += 1
        first = self.reference is None
        if first:
            self._remember(blocks, labels, present, torch.ones_like(blocks[:, :, 0]))
            if min(self._seen, len(self._window["labels"])) >= reference.MIN_ROWS:
                self._refit()
        if self.reference is None:
            return None
        gaussians, screen, cross = vars(self.reference).values()

        points = gaussians.whitened(blocks)
        levels = screen.levels(gaussians.from_class(points, labels), labels)
        levels = self._freshen(0, levels.where(present, math.nan))
        spread = reference.by_row(screen.spread, labels)
        scores = levels / spread
        leaps, shifted = torch.zeros_like(levels), present.new_zeros(len(present))
        if rows is not None and self._steps > SETTLING_STEPS:
            far = (scores > reference.FAILING_SCORE) | (levels > reference.NEAREST_FAILURE)
            earlier, seen, _ = self.history.recall(rows)
            if seen.any():
                seen &= present
                leaps, far, shifted = self._leaps(blocks, points, earlier, labels, seen, far)
            standing = self.history.leaps(rows)
            if self._swaps and blamed.any():
                # Or a cheat could swap a row's inputs once, and be believed from then on.
                far |= blamed[:, None] & (standing > history.REJECTED_LEAP)
            # A block keeps its leap while it stays far out.
            leaps = leaps.maximum(standing).where(far, 0)
            entry = (rows, labels, blocks, present, far, leaps, batch.epoch)
            self._to_learn.append(lambda: self.history.record(*entry))
        leapt = leaps > history.REJECTED_LEAP
        failed = screen.excess(levels, labels) > 0
        if len(doubted := failed.any(0).nonzero()[:, 0]):
            distances = gaussians.from_every_class(points[:, doubted])
            failed[:, doubted] &= screen.suits_no_class(distances - self._staleness[0].unsqueeze(2))
        failed |= leapt

        distances = gaussians.from_witnesses(blocks).where(witnessed(present & ~failed), math.nan)
        residuals = self._freshen(1, cross.levels(distances, labels))
        excess = cross.excess(residuals, labels)
        if len(doubted := (excess > 0).any(0).nonzero()[:, 0]):
            strange = cross.suits_no_class(
                (distances[:, doubted] - self._staleness[1]).unsqueeze(2)
            )
            failed[:, doubted] |= reference.worst_only(excess[:, doubted].where(strange, 0))

        def follow() -> None:
            weights = reference.weigh(levels, spread, screen.bar)
            self._remember(blocks, labels, present & ~leapt, weights)
            if self._steps >= self._next_fit:
                self._refit()

        if not first:
            self._to_learn.append(follow)
        scores = scores.fmax(residuals / reference.by_row(cross.spread, labels))
        return Screened(failed, scores, int((leaps > history.CONTRADICTING_LEAP).sum()), shifted)

    @torch.inference_mode()
    def settle(self) -> None:
        """Bring the history and the reference up to date with the last batch."""
        while self._to_learn:
            self._to_learn.pop(0)()

    def _leaps(
        self,
        blocks: Tensor,
        points: Tensor,
        earlier: Tensor,
        labels: Tensor,
        compared: Tensor,
        far: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The leaps that count, the blocks that are far out or swapped, and the parties that have
        shifted."""
        assert self.reference is not None
        gaussians = self.reference.gaussians
        usual = reference.by_row(self.reference.screen.median, labels)
        unit = usual.exp()

        # What all of a party's blocks have moved by is training.
        near, moves = compared & ~far, (blocks - earlier) @ gaussians.whiten
        shifted = self._note_pace(moves.norm(dim=2) / unit, compared)
        weights = near.float().unsqueeze(1)
        moves -= weights @ moves / (weights.sum(2, keepdim=True) + 1)
        lengths = moves.norm(dim=2)
        median = history.median(lengths, compared)
        steady = compared & (lengths <= 2 * median)

        # Any other block's leap is below 1, so the rest of the work is for these few rows.
        moved = compared & ~steady & ~(lengths <= unit)
        if not len(doubted := moved.any(0).nonzero()[:, 0]):
            return torch.zeros_like(lengths), far, shifted

        def few(values: Tensor) -> Tensor:
            return values.index_select(1, doubted)

        usual, moved, labels = few(usual), few(moved), labels[doubted]
        start = gaussians.from_class(few(points) - few(moves), labels)
        leaps = history.leap_sizes(few(lengths), start, usual, median).where(few(far) & moved, 0)
        if (leaps > history.REJECTED_LEAP).any():
            # So is a stretch: in a spike of the loss, a table's tail can triple within an epoch.
            carried = gaussians.whitened(history.carry_over(earlier, blocks, near))
            left, then = (points - carried).norm(dim=2), gaussians.from_class(few(carried), labels)
            sizes = history.leap_sizes(few(left), then, usual, history.median(left, compared))
            offsets = (few(one) - gaussians.centre for one in (earlier, blocks))
            leaps = history.excuse_stretches(leaps.fmin(sizes), *offsets)
        if self._swaps:
            # A block that began far out may be of a table's tail, of which the map knows nothing.
            ordinary = moved & (start < usual + reference.NEAREST_FAILURE)
            swaps = swap_leaps(points, moves, steady, compared, doubted, ordinary, usual)
            leaps, far = leaps.maximum(swaps), far.index_copy(1, doubted, few(far) | (swaps > 0))
        return torch.zeros_like(lengths).index_copy_(1, doubted, leaps), far, shifted

    def _note_pace(self, moves: Tensor, compared: Tensor) -> Tensor:
        """The parties whose median move is far above their recent ones."""
        pace = history.median(moves, compared)[:, 0].where(compared.sum(1) >= _SHIFT_ROWS, math.nan)
        shifted = pace > _SHIFT * self._pace.clamp(min=1)
        self._pace = pace.fmax(0.95 * self._pace)
        return shifted

    def _freshen(self, check: int, levels: Tensor) -> Tensor:
        """Take off what all of a party's blocks have gained since the last fit."""
        median = levels.nanmedian(1, keepdim=True).values
        trust = ((~levels.isnan()).sum(1, keepdim=True) / _STEADY_ROWS).clamp(max=1)
        self._staleness[check] += ((median - self._staleness[check]) * trust).nan_to_num(0)
        return levels - self._staleness[check]

    def _remember(self, blocks: Tensor, labels: Tensor, usable: Tensor, weights: Tensor) -> None:
        size = len(self._window["labels"])
        count = min(len(labels), size)
        start = self._seen % size
        fitting = min(count, size - start)
        # The ring is filled to its end, and then from its beginning.
        for slots, rows in (
            (slice(start, start + fitting), slice(fitting)),
            (slice(count - fitting), slice(fitting, count)),
        ):
            self._window["labels"][slots] = labels[rows]
            for name, values in (("blocks", blocks), ("usable", usable), ("weights", weights)):
                self._window[name][:, slots] = values[:, rows]
        self._seen += count

    def _refit(self) -> None:
        labels = self._window["labels"][: self._seen]
        blocks, usable, weights = (
            self._window[name][:, : self._seen] for name in ("blocks", "usable", "weights")
        )
        rounds = 1
        if self.reference is None:
            weights.copy_(reference.weigh_unlabelled(reference.from_median(blocks, usable)))
            rounds = 3
        self.reference, refitted = Reference.fit(
            blocks, labels, usable, weights, self._classes, RIDGE, rounds, self._tails
        )
        weights.copy_(refitted)
        self._staleness.zero_()
        self._next_fit = self._steps + min(self._longest_gap, 1 + self._steps // self._haste)

    def state(self) -> State:
        self.settle()
        return {
            "window": {name: values.clone() for name, values in self._window.items()},
            "staleness": self._staleness.clone(),
            "pace": self._pace,
            "counters": [self._seen, self._steps, self._next_fit],
            "reference": self.reference.state() if self.reference else None,
            "history": self.history.state(),
        }

    def load_state(self, state: State) -> None:
        self._to_learn.clear()
        self._window = {name: values.clone() for name, values in state["window"].items()}
        self._staleness = state["staleness"].clone()
        self._pace = state["pace"]
        self._seen, self._steps, self._next_fit = state["counters"]
        self.reference = Reference.from_state(state["reference"]) if state["reference"] else None
        self.history.load_state(state["history"])
