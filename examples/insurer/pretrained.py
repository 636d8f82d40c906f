"""A partner's own model of its images: a pretrained ResNet-18 from the model hub, and a head."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn
from torchvision.models import resnet18


class Encoder(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        resnet = resnet18()
        weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
        resnet.load_state_dict(load_file(weights))
        # The first two of its four stages, since small images have few pixels left after them.
        self.frozen = nn.Sequential(*list(resnet.children())[:6]).requires_grad_(False)
        self.head = nn.Sequential(nn.BatchNorm1d(128), nn.Linear(128, outputs))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        # In training mode, its batch norms would forget what they were trained with.
        return self.head(self.frozen.eval()(images).mean((2, 3)))


def build(inputs: tuple[int, int, int], outputs: int) -> nn.Module:
    return Encoder(outputs)
