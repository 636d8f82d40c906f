"""Which kind of model a design stands for. Only a network or an own module brings PyTorch."""

from pathlib import Path

from securesplit.client.hook import Hook
from securesplit.client.vertical.capped_scores import CappedScoreModel
from securesplit.client.vertical.model import PartyDesign, PartyModel
from securesplit.client.vertical.scores import ScoreModel
from securesplit.core.config.job import Device, ModelKind
from securesplit.core.config.model_names import Builder
from securesplit.core.inputs.features import Features


def prepare(kind: ModelKind, device: Device) -> None:
    """Do the slow import, and find a missing GPU, before the server waits for an answer."""
    if kind == "network":
        from securesplit.core.models.networks import choose_device

        choose_device(device)


def build_model(
    design: PartyDesign,
    features: Features,
    hook: Hook,
    folder: Path,
    device: Device = "cpu",
    builder: Builder | None = None,
) -> PartyModel:
    parts = (design, features, hook, folder, device, builder)
    if design.kind == "scores":
        return (CappedScoreModel if design.caps else ScoreModel)(*parts)
    from securesplit.client.vertical.network import NetworkModel

    return NetworkModel(*parts)
