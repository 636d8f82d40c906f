"""Users' models, for jobs to name as `support.own_models:NAME`."""

import random

import numpy as np
import torch
from torch import nn


class Awkward(nn.Module):
    """Batch norm, every kind of randomness, and lazy, tied and frozen weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.first, self.norm, self.drop = nn.LazyLinear(12), nn.BatchNorm1d(12), nn.Dropout(0.2)
        self.twice, self.again, self.frozen = (nn.Linear(12, 12) for _ in range(3))
        self.again.weight = self.twice.weight
        self.frozen.requires_grad_(False)
        self.last = nn.Linear(12, outputs)

    def forward(self, rows):
        hidden = self.drop(self.norm(self.first(rows)).relu())
        if self.training:
            hidden = hidden + 0.01 * (random.random() + np.random.rand())
        return self.last(hidden + self.again(self.twice(self.frozen(hidden)).relu()))


def with_optimizer(inputs, outputs):
    module = Awkward(inputs, outputs)
    return module, torch.optim.SGD(module.parameters(), lr=0.05, momentum=0.9)


def small(inputs, outputs):
    module = nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))
    module.max_epochs = 6
    return module


def too_wide(inputs, outputs):
    return nn.Linear(inputs, outputs + 1)
