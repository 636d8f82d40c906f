"""The bottom and top models, and the merges between them."""

import itertools
import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from securesplit.core.config.job import Device, Merge, ModelConfig
from securesplit.core.config.model_names import Builder
from securesplit.core.errors import InputError
from securesplit.core.inputs.canvas import Canvas
from securesplit.core.models.convolution import Convolutions
from securesplit.core.models.own import OwnModule
from securesplit.core.seeds import generator
from securesplit.core.tasks.decision import Decision

_CODE_WIDTH = 8
# Adam's steps have one size, and a category's vector gets few of them.
_CODE_GAIN = 3
# Half of a term's vector starts at random. From zero, all texts would first give one block, and
# Quorum would blame the leap of those with a telling word. The other half learns without noise.
# In a long text one word counts for little, and the noise would drown what noisy labels teach.
_TERM_SPREAD, _SHORT_TEXT = 0.5, 32


def choose_device(name: Device) -> torch.device:
    if name == "cpu":
        return torch.device("cpu")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("The device is 'cuda', but PyTorch finds no GPU. Use 'cpu' or 'auto'.")
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def perceptron(widths: Sequence[int], seed: int) -> nn.Sequential:
    """Linear layers with ReLU between, initialised as PyTorch does but from `seed` alone."""
    random = generator(seed, "weights")
    layers: list[nn.Module] = []
    for inputs, outputs in itertools.pairwise(widths):
        with torch.random.fork_rng(devices=[]):
            layer = nn.Linear(inputs, outputs)
        bound = 1 / math.sqrt(inputs)
        for weights in layer.parameters():
            weights.detach().copy_(torch.from_numpy(random.uniform(-bound, bound, weights.shape)))
        layers += [layer, nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])


class Lookup(nn.Module):
    """Puts a learnt vector in the place of each category's number, and the scaled sum of its terms'
    vectors in the place of a text. A category's starts at zero, so one that is rare, or unknown
    (number 0), says little or nothing."""

    def __init__(self, inputs: int, codes: Mapping[int | range, int], seed: int) -> None:
        super().__init__()
        coded = {n for one in codes for n in (one if isinstance(one, range) else [one])}
        self._plain = [n for n in range(inputs) if n not in coded]
        self._coded = list(codes)
        self.vectors = nn.ParameterList(torch.zeros(1 + n, _CODE_WIDTH) for n in codes.values())
        random = generator(seed, "terms")
        for slots, table in zip(codes, self.vectors, strict=True):
            if isinstance(slots, range):
                half = table.detach()[1:, : _CODE_WIDTH // 2]
                spread = _TERM_SPREAD * min(1, _SHORT_TEXT / len(slots))
                half.copy_(torch.from_numpy(random.normal(0, spread, half.shape)))
        self.outputs = len(self._plain) + _CODE_WIDTH * len(codes)

    def forward(self, inputs: Tensor) -> Tensor:
        found = (_looked_up(inputs, *one) for one in zip(self._coded, self.vectors, strict=True))
        return torch.cat([inputs[:, self._plain], *(_CODE_GAIN * one for one in found)], 1)


def _looked_up(inputs: Tensor, slots: int | range, table: Tensor) -> Tensor:
    chosen = inputs[:, slots] if isinstance(slots, int) else inputs[:, slots.start : slots.stop]
    numbers = chosen.round().long().clamp(0, len(table) - 1)
    if isinstance(slots, int):
        return nn.functional.embedding(numbers, table)
    sums = nn.functional.embedding_bag(numbers, table, mode="sum", padding_idx=0)
    return sums * (numbers > 0).sum(1, keepdim=True).clamp(min=1).rsqrt()


def bottom_model(
    inputs: int,
    hidden: Sequence[int],
    embedding: int,
    seed: int,
    codes: Mapping[int | range, int] = {},
) -> nn.Sequential:
    """`codes` is what `codes_in` gives."""
    if not codes:
        return perceptron([inputs, *hidden, embedding], seed)
    lookup = Lookup(inputs, codes, seed)
    return nn.Sequential(lookup, *perceptron([lookup.outputs, *hidden, embedding], seed))


def image_model(
    architecture: str, canvas: Canvas, hidden: Sequence[int], embedding: int, seed: int
) -> nn.Sequential:
    convolutions = Convolutions(architecture, canvas, seed)
    return nn.Sequential(convolutions, bottom_model(convolutions.outputs, hidden, embedding, seed))


def start_at_prior(model: nn.Module, counts: Tensor) -> None:
    """Begin by answering with the class frequencies, so that rare classes cost no epochs."""
    *_, bias = model.parameters()
    prior = (counts + 1.0).log()
    bias.detach().copy_(prior - prior.mean())


def copy_of_weights(model: nn.Module) -> dict[str, Tensor]:
    return {name: weights.clone() for name, weights in model.state_dict().items()}


def only_kept(blocks: Tensor, keep: Tensor) -> Tensor:
    """Zeros in the place of the other blocks. With none to replace, no copy is made."""
    if not len(others := (~keep).flatten().nonzero()[:, 0]):
        return blocks
    # By index, since a mask takes three times as long.
    return blocks.flatten(0, 1).index_fill(0, others, 0).view(blocks.shape)


def merge_blocks(blocks: Tensor, keep: Tensor, how: Merge) -> Tensor:
    """Merge rows x parties x width into one vector a row, from the kept blocks only.

    A row with no kept block becomes zeros.
    """
    kept = keep.unsqueeze(2)
    if how == "concat":
        return only_kept(blocks, keep).flatten(1)
    count = kept.sum(1)
    if how == "mean":
        return only_kept(blocks, keep).sum(1) / count.clamp(min=1)
    if how == "max":
        merged = torch.where(kept, blocks, -math.inf).amax(1)
    elif how == "min":
        merged = torch.where(kept, blocks, math.inf).amin(1)
    else:
        ordered = torch.where(kept, blocks, math.inf).sort(dim=1, stable=True).values
        middle = torch.stack([(count - 1).clamp(min=0) // 2, count // 2], dim=1)
        merged = ordered.gather(1, middle.expand(-1, -1, blocks.shape[2])).mean(1)
    return torch.where(count > 0, merged, 0)


class TopModel(nn.Module):
    """The label holder's model: merged blocks, one bit for each absent party, its own columns."""

    decision = Decision()
    """Set when training ends."""

    def __init__(
        self,
        model: ModelConfig,
        parties: int,
        classes: int,
        own_inputs: int,
        seed: int,
        amounts: bool = False,
        own_codes: Mapping[int | range, int] = {},
        builder: Builder | None = None,
    ):
        """`builder` is that of the operator's own head."""
        super().__init__()
        self.merge = model.merge
        self.own: nn.Module | None = None
        inputs = model.embedding * (parties if model.merge == "concat" else 1) + parties
        if own_inputs:
            self.own = bottom_model(own_inputs, model.bottom, model.embedding, seed + 1, own_codes)
            inputs += model.embedding

        def layers(outputs: int, seed: int) -> nn.Module:
            if builder:
                return OwnModule(builder, torch.zeros(1, inputs), outputs, seed)
            return perceptron([inputs, *model.top_layers, outputs], seed)

        self.head = layers(classes, seed)
        self.amount = layers(1, seed + 2) if amounts else None

    def head_inputs(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor:
        parts = [merge_blocks(blocks, keep, self.merge), (~keep).to(blocks.dtype)]
        if self.own is not None:
            parts.append(self.own(own))
        return torch.cat(parts, dim=1)

    def forward(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor:
        """Logits from blocks (rows x parties x width), keep (rows x parties) and own (rows x n)."""
        logits: Tensor = self.head(self.head_inputs(blocks, keep, own))
        return logits

    def amounts(self, blocks: Tensor, keep: Tensor, own: Tensor) -> Tensor | None:
        """For regression, each row's amount, in units of the training amounts' spread."""
        return self.amount(self.head_inputs(blocks, keep, own))[:, 0] if self.amount else None
