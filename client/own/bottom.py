"""A party's own module, behind whatever turns its inputs into a batch."""

from torch import Tensor

from securesplit.client.own.dataset import Batches, DatasetFeatures
from securesplit.core.config.model_names import Builder
from securesplit.core.inputs.canvas import Canvas
from securesplit.core.inputs.features import Features
from securesplit.core.inputs.tabular import codes_in
from securesplit.core.models.networks import Lookup
from securesplit.core.models.own import Front, OwnModule
from securesplit.core.storage import State


class _Images:
    def __init__(self, canvas: Canvas) -> None:
        self._canvas, self.outputs = canvas, tuple(canvas.shape)

    def __call__(self, inputs: Tensor) -> Tensor:
        return self._canvas.draw(inputs)


def own_bottom(
    builder: Builder,
    features: Features,
    preprocessing: State,
    inputs: Tensor,
    outputs: int,
    seed: int,
) -> OwnModule:
    front: Front | None = None
    if isinstance(features, DatasetFeatures):
        front = Batches(features)
    elif features.canvas:
        front = _Images(features.canvas)
    elif codes := codes_in(preprocessing.get("table", {})):
        front = Lookup(inputs.shape[1], codes, seed)
    return OwnModule(builder, inputs, outputs, seed, front)
