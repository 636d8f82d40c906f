"""The block that each party last sent for each training row.

An honest block is a function of the row's features and of weights that move slowly. A party whose
block for a row leaps away from its last one contradicts itself. No other party's blocks enter into
this, so none can frame it. Tensors are parties x rows (x width).
"""

import math

import torch
from torch import Tensor

from securesplit.core.seeds import generator
from securesplit.core.storage import State
from securesplit.defenses.base import Setup

# A leap is a block's move over what is usual. From the first size on, the block is rejected; from
# the second, it counts as a contradiction.
REJECTED_LEAP = 2.5
CONTRADICTING_LEAP = 4.0
# Past this many values for each party, a secret sample of the rows is remembered.
_MEMORY_VALUES = 2**22
_IN_LINE = 0.95
_STRETCH = math.log(5)
_RIDGE = 0.05
_LARGEST = torch.finfo(torch.float16).max


class History:
    def __init__(self, setup: Setup, width: int) -> None:
        parties, device = len(setup.parties), setup.device
        self._seed = setup.seed
        self._rows_per_slot = max(1, math.ceil(setup.train_rows * width / _MEMORY_VALUES))
        self._slots = {
            "blocks": torch.empty(0, parties, width, dtype=torch.float16, device=device),
            "seen": torch.empty(0, parties, dtype=torch.bool, device=device),
            # For a block that is far out: the largest leap on its way there, and from which epoch.
            "leaps": torch.empty(0, parties, device=device),
            "since": torch.empty(0, parties, dtype=torch.int32, device=device),
            # The epoch in which the block last changed at all.
            "changed": torch.empty(0, parties, dtype=torch.int32, device=device),
            "labels": torch.empty(0, dtype=torch.int32, device=device),
        }
        self._chosen = self._choose()

    def recall(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The last blocks, which of them exist, and the epoch since which each is far out."""
        slots, tracked = self._find(rows)
        blocks, seen, since = (
            self._slots[name].index_select(0, slots).transpose(0, 1)
            for name in ("blocks", "seen", "since")
        )
        return (
            blocks.to(torch.float32, memory_format=torch.contiguous_format),
            seen & tracked,
            since,
        )

    def record(
        self,
        rows: Tensor,
        labels: Tensor,
        blocks: Tensor,
        present: Tensor,
        far: Tensor,
        leaps: Tensor,
        epoch: int,
    ) -> None:
        slots, tracked = self._find(rows)
        stored = self._slots | {"blocks": _words(self._slots["blocks"])}
        since = stored["since"].index_select(0, slots).T
        since = since.masked_fill(since < 0, epoch).masked_fill(~far, -1)
        blocks = blocks.clamp(-_LARGEST, _LARGEST).half()
        blocks = _words(blocks).transpose(0, 1)
        changed = (blocks != stored["blocks"].index_select(0, slots)).any(2)
        latest = {
            "blocks": blocks,
            "changed": stored["changed"].index_select(0, slots).masked_fill(changed, epoch),
            "seen": present.T,
            "leaps": leaps.T,
            "since": since.T,
            "labels": labels.int(),
        }
        for name, values in latest.items():
            if self._rows_per_slot == 1:
                stored[name].index_copy_(0, slots, values)
            else:
                stored[name].index_copy_(0, slots[tracked], values[tracked])

    def leaps(self, rows: Tensor) -> Tensor:
        """For each block that is far out, the largest leap on its way there."""
        slots, tracked = self._find(rows)
        return self._slots["leaps"].index_select(0, slots).T * tracked

    def unchanged_since(self, rows: Tensor) -> Tensor:
        return self._slots["changed"][self._find(rows)[0]].T

    def contradictions(self) -> tuple[Tensor, Tensor, Tensor]:
        """Over all remembered rows: the standing contradictions, the labels and `since`."""
        stored = self._slots
        return stored["leaps"].T > CONTRADICTING_LEAP, stored["labels"], stored["since"].T

    def _find(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        every = self._rows_per_slot == 1
        slots = rows if every else rows // self._rows_per_slot
        missing = int(slots.max()) + 1 - len(self._chosen) if len(rows) else 0
        if missing > 0:
            for name, values in self._slots.items():
                blank = -1 if name in ("since", "labels") else 0
                added = values.new_full((missing, *values.shape[1:]), blank)
                self._slots[name] = torch.cat([values, added])
            self._chosen = self._choose()
        if every:
            return slots, torch.ones_like(slots, dtype=torch.bool)
        return slots, self._chosen[slots] == rows % self._rows_per_slot

    def _choose(self) -> Tensor:
        labels = self._slots["labels"]
        draws = generator(self._seed, "remembered rows").random(len(labels))
        return torch.from_numpy(draws * self._rows_per_slot).long().to(labels.device)

    def state(self) -> State:
        return {name: values.clone() for name, values in self._slots.items()}

    def load_state(self, state: State) -> None:
        self._slots = {name: values.clone() for name, values in state.items()}
        self._chosen = self._choose()


def _words(halves: Tensor) -> Tensor:
    """The same memory four values at a time, which is compared and scattered that much faster."""
    return halves if halves.shape[-1] % 4 else halves.view(torch.int64)


def median(values: Tensor, among: Tensor) -> Tensor:
    """Parties x 1, and NaN for a party with no values."""
    return values.where(among, math.nan).nanmedian(1, keepdim=True).values


def leap_sizes(lengths: Tensor, start: Tensor, usual: Tensor, median_length: Tensor) -> Tensor:
    """The `lengths` of whitened moves, over the most of: the usual distance from the class, the
    distance that the block started at, and twice the median move. Distances are logarithms."""
    return lengths / start.fmax(usual).exp().fmax(2 * median_length)


def excuse_stretches(leaps: Tensor, earlier: Tensor, later: Tensor) -> Tensor:
    """A block that has only moved along its own line from the centre is no contradiction.

    Training does that to a table's tail, which is mostly of one class and so would be blamed.
    `earlier` and `later` are offsets from the centre.
    """
    growth = (later.norm(dim=2) / earlier.norm(dim=2)).log().abs()
    strange = ~in_line(earlier, later) | (growth > _STRETCH)
    return leaps.where(strange, leaps.clamp(max=CONTRADICTING_LEAP))


def in_line(earlier: Tensor, later: Tensor) -> Tensor:
    return torch.cosine_similarity(earlier, later, dim=2) > _IN_LINE


def carry_over(earlier: Tensor, blocks: Tensor, steady: Tensor) -> Tensor:
    """The earlier blocks as today's weights would give them."""
    return expected_moves(earlier, blocks - earlier, steady).add_(earlier)


def expected_moves(earlier: Tensor, moves: Tensor, steady: Tensor) -> Tensor:
    """As far as a linear map fitted to the `steady` rows can tell. The ridge leaves alone the
    directions that those do not use."""
    weights = (steady / steady.sum(1, keepdim=True).clamp(min=1)).unsqueeze(1)
    centred, common = earlier - weights @ earlier, weights @ moves
    weighted = centred.mT * weights
    covariance = (weighted @ centred).double()
    variances = covariance.diagonal(dim1=1, dim2=2)
    variances += _RIDGE * variances.mean(1, keepdim=True) + 1e-12
    slopes = torch.linalg.solve(covariance, (weighted @ (moves - common)).double())
    return torch.baddbmm(common, centred, slopes.float())
