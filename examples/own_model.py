"""A partner trains a PyTorch module of its own. After a kill, the same command goes on."""

import sys

from torch import nn

import securesplit


def build(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(
        nn.Linear(inputs, 32),
        nn.BatchNorm1d(32),
        nn.ReLU(),
        nn.Dropout(0.2),
        nn.Linear(32, outputs),
    )


if __name__ == "__main__":
    party = securesplit.Party(
        "telco.csv", id="customer", model=build, invite="telco.invite", out="telco-run"
    )
    party.train(resume=True)
    if "--serve" in sys.argv:
        party.serve()
