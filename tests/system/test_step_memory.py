"""The commands seldom search for cycles, so what a step leaves in one would pile up."""

import gc

import pytest
from support.deployment import At, Deployment, lender

from securesplit.defenses import Batch
from securesplit.proto import messages


@pytest.fixture
def no_collection():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def test_a_steps_blocks_are_freed_without_a_collection(tmp_path, no_collection):
    kinds, alive = (messages.Embedding, messages.Gradient, Batch), []

    def count():
        alive.append(sum(type(one) in kinds for one in gc.get_objects()))

    with Deployment(lender(tmp_path), tmp_path) as here:
        server = here.server()
        here.client("bank", At(10, count)), here.client("telco", At(50, count))
        server.result(120)
    assert alive[1] - alive[0] < 10
