"""The default split model in plain PyTorch. It imports nothing of SecureSplit, so that Flower's
environment can use it too."""

import itertools
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

PARTIES, WIDTH = 4, 32
BOTTOM, TOP = [196, 256, 128, 64, WIDTH], [PARTIES * WIDTH, 128, 64, 10]


def layers(widths: list[int]) -> nn.Sequential:
    pairs = [(nn.Linear(one, other), nn.ReLU()) for one, other in itertools.pairwise(widths)]
    return nn.Sequential(*[*itertools.chain(*pairs)][:-1])


def time_epochs(
    epochs: int, batch_size: int, rows: tuple[int, int], step: Callable[[Tensor, bool], None]
) -> list[float]:
    """`rows` are those for training and for validation. The first epoch is the warm-up."""
    seconds = []
    for _ in range(epochs):
        began = time.perf_counter()
        for batch in torch.randperm(rows[0]).split(batch_size):
            step(batch, True)
        with torch.no_grad():
            step(torch.arange(rows[0], sum(rows)), False)
        seconds.append(time.perf_counter() - began)
    return seconds[1:]


def one_process(data: dict[str, Tensor], epochs: int, batch_size: int) -> list[float]:
    bottoms, top = nn.ModuleList(layers(BOTTOM) for _ in range(PARTIES)), layers(TOP)
    optimizer = torch.optim.Adam([*bottoms.parameters(), *top.parameters()])

    def step(rows: Tensor, training: bool) -> None:
        blocks = [one(data[f"p{n}"].index_select(0, rows)) for n, one in enumerate(bottoms)]
        loss = cross_entropy(top(torch.cat(blocks, 1)), data["labels"][rows])
        if training:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    return time_epochs(epochs, batch_size, tuple(data["rows"].tolist()), step)


def matrix_products(batch_size: int, repeats: int) -> list[float]:
    """The seconds of a step's products alone, forward and back: the floor of its arithmetic."""
    work = []
    for widths in (*[BOTTOM] * PARTIES, TOP):
        for one, other in itertools.pairwise(widths):
            inputs, outputs = torch.randn(batch_size, one), torch.randn(batch_size, other)
            weights = torch.randn(one, other)
            work += [(inputs, weights, outputs.clone()), (inputs.T, outputs, weights.clone())]
            if one != BOTTOM[0]:
                work.append((outputs, weights.T, inputs.clone()))
    seconds = []
    for _ in range(repeats + 1):
        began = time.perf_counter()
        for left, right, result in work:
            torch.mm(left, right, out=result)
        seconds.append(time.perf_counter() - began)
    return seconds[1:]
