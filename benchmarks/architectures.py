"""Architectures beside the plain residual ones. Each takes images in [0, 1]."""

import torch
from torch import Tensor, nn
from torch.nn.functional import silu


class PreActivationBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first_norm = nn.BatchNorm2d(inputs)
        self.first = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.second_norm = nn.BatchNorm2d(outputs)
        self.second = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        hidden = self.first(silu(self.first_norm(features)))
        total: Tensor = self.second(silu(self.second_norm(hidden))) + self.shortcut(features)
        return total


def pre_activation_resnet() -> nn.Module:
    """For 28×28 grey images, with SiLU, like the leading robust models."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, 1, 1, bias=False),
        PreActivationBlock(16, 16, 1),
        PreActivationBlock(16, 32, 2),
        PreActivationBlock(32, 64, 2),
        nn.BatchNorm2d(64),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def pooling_network() -> nn.Module:
    """For 28×28 grey images, with ReLUs and max pooling."""
    first = (nn.Conv2d(1, 16, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    second = (nn.Conv2d(16, 32, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2))
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 7 * 7, 64), nn.ReLU(), nn.Linear(64, 10))


class VisionTransformer(nn.Module):
    """For 28×28 grey images: 16 patches, four layers of width 96."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, 96, 7, 7)
        self.positions = nn.Parameter(0.02 * torch.randn(1, 16, 96))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(96, 4, 192, 0.0, "gelu", batch_first=True, norm_first=True) for _ in range(4))
        )
        self.norm = nn.LayerNorm(96)
        self.head = nn.Linear(96, 10)

    def forward(self, images: Tensor) -> Tensor:
        tokens = self.patches(images * 2 - 1).flatten(2).transpose(1, 2) + self.positions
        logits: Tensor = self.head(self.norm(self.layers(tokens)).mean(1))
        return logits
