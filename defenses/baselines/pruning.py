"""Defenses that cut weights out of the finished top model."""

from collections.abc import Sequence
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, linear

from securesplit.core.errors import InputError
from securesplit.core.models import TopModel
from securesplit.core.options import Options
from securesplit.core.seeds import generator
from securesplit.defenses.base import Batch, Defense, Setup, Verdict


def _layers(top: TopModel) -> list[nn.Linear]:
    return [layer for layer in top.head.modules() if isinstance(layer, nn.Linear)]


class MagnitudeOptions(Options):
    share: float = Field(0.05, ge=0, le=1)


class MagnitudePruning(Defense):
    """Zeroes the largest weights of each layer."""

    kinds = ("network",)
    options_type = MagnitudeOptions

    def calibrate(self, trained: Batch, held_out: Batch, top: TopModel) -> Verdict:
        pruned = []
        for layer in _layers(top):
            weights = layer.weight.detach().view(-1)
            pruned.append(round(self.options.share * len(weights)))
            weights[weights.abs().topk(pruned[-1]).indices] = 0
        return Verdict(keep=trained.present, events=[{"event": "pruned", "weights": pruned}])


class AdversarialOptions(Options):
    rows: int = Field(500, ge=1)
    steps: int = Field(2000, ge=1, le=1_000_000)
    bound: float = Field(0.4, ge=0, le=1)
    threshold: float = Field(0.2, ge=0, le=1)


class AdversarialPruning(Defense):
    """ANP (Wu and Wang, NeurIPS 2021): prunes the hidden neurons that make the loss on clean rows
    most sensitive to a change of their gain."""

    kinds = ("network",)
    options_type = AdversarialOptions
    BATCH_ROWS, RATE, MOMENTUM, CLEAN_SHARE = 128, 0.2, 0.9, 0.2

    def __init__(self, options: AdversarialOptions, setup: Setup) -> None:
        super().__init__(options, setup)
        if setup.own_top:
            raise InputError(
                "The defense 'anp' needs the built-in top. Take it out of 'defenses', or give "
                "model.top a list of widths."
            )

    def calibrate(self, trained: Batch, held_out: Batch, top: TopModel) -> Verdict:
        layers, pruned = _layers(top), []
        if len(layers) > 1:
            with torch.enable_grad():
                masks = self._masks(held_out, top)
            for layer, mask in zip(layers, masks, strict=False):
                weak = mask < self.options.threshold
                layer.weight.detach()[weak] = layer.bias.detach()[weak] = 0
                pruned.append(int(weak.sum()))
        return Verdict(keep=trained.present, events=[{"event": "pruned", "neurons": pruned}])

    def _masks(self, clean: Batch, top: TopModel) -> Sequence[Tensor]:
        random, bound = generator(self.setup.seed, "anp"), self.options.bound
        clean = clean.take(torch.from_numpy(random.permutation(len(clean))[: self.options.rows]))
        assert clean.labels is not None
        inputs = top.head_inputs(clean.blocks, clean.present, clean.own).detach()
        layers = [(layer.weight.detach(), layer.bias.detach()) for layer in _layers(top)]
        widths = [len(bias) for _, bias in layers[:-1]]
        first = linear(inputs, layers[0][0])
        masks = inputs.new_ones(sum(widths), requires_grad=True)
        velocity = torch.zeros_like(masks)

        def loss(rows: Any, gains: Tensor, bias_gains: Tensor) -> Tensor:
            assert clean.labels is not None
            values = first[rows]
            for index, scales in enumerate(torch.stack([gains, bias_gains]).split(widths, dim=1)):
                hidden = (scales[0] * values + scales[1] * layers[index][1]).relu()
                values = linear(hidden, layers[index + 1][0])
            return cross_entropy(values + layers[-1][1], clean.labels[rows])

        for _ in range(self.options.steps):
            rows = torch.from_numpy(random.integers(len(clean), size=self.BATCH_ROWS))
            shifts = inputs.new_tensor(random.uniform(-bound, bound, (2, len(masks))))
            shifts.requires_grad_()
            [ascent] = torch.autograd.grad(loss(rows, masks + shifts[0], 1 + shifts[1]), shifts)
            worst = (shifts.detach() + bound * ascent.sign()).clamp(-bound, bound)
            total = loss(rows, masks + worst[0], 1 + worst[1]).lerp(
                loss(rows, masks, torch.ones_like(masks)), self.CLEAN_SHARE
            )
            velocity = self.MOMENTUM * velocity + torch.autograd.grad(total, masks)[0]
            masks.detach().sub_(self.RATE * velocity).clamp_(0, 1)
        return list(masks.detach().split(widths))
