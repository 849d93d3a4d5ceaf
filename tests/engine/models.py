"""A model of each family that the runner must lower, for 3×12×12 images."""

import warnings

import torch
from torch import nn

from benchmarks.architectures import PreActivationBlock
from tests.material import with_statistics


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.BatchNorm2d(16), nn.ReLU(inplace=True))
        self.main = nn.Sequential(nn.Conv2d(16, 32, 3, 2, 1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 1, 1))
        self.shortcut = nn.Sequential(nn.Conv2d(16, 32, 1, 2, bias=False), nn.BatchNorm2d(32, affine=False))
        self.head = nn.Linear(32, 5)
        self.register_buffer("mean", torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1))

    def forward(self, x):
        x = self.stem((x - self.mean) / self.mean)
        out = self.main(x)
        out += self.shortcut(x)
        return self.head(out.relu_().mean((2, 3)))


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 16, 4, 4), nn.Linear(16, 5)
        self.token, self.positions = nn.Parameter(torch.randn(1, 1, 16)), nn.Parameter(torch.randn(1, 10, 16))
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.1, "gelu", batch_first=True, norm_first=True)

    def forward(self, x):
        tokens = torch.cat([self.token.expand(x.shape[0], -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.layer(tokens + self.positions)[:, 0])


class Recurrent(nn.Module):
    """Reads an image row by row."""

    def __init__(self, kind):
        super().__init__()
        self.rows, self.head = kind(36, 8, batch_first=True, bidirectional=True), nn.Linear(16, 5)
        self.scale = torch.linspace(1, 2, 36)  # neither a parameter nor a buffer, so `to` leaves it behind

    def forward(self, x):
        return self.head(self.rows(x[:, :, ::3].transpose(1, 2).flatten(2) * self.scale)[0][:, -1])


def head(channels):
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 5))


FAMILIES = {
    "residual": Residual,
    "transformer": Transformer,
    "lstm": lambda: Recurrent(nn.LSTM),
    "gru": lambda: Recurrent(nn.GRU),
    "pre-activation": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), PreActivationBlock(8, 16, 2), head(16)),
    "perceptron": lambda: nn.Sequential(
        nn.Flatten(), nn.Linear(432, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 5)
    ),
    "depthwise": lambda: nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2), nn.Hardswish(), nn.Conv2d(8, 16, 3, 1, 1, groups=8), nn.BatchNorm2d(16), nn.ReLU6()),
        *(nn.Conv2d(16, 16, 3, 2, 1, groups=16), head(16)),
    ),
    "pooling": lambda: nn.Sequential(
        *(
            nn.Conv2d(3, 8, 3),
            nn.GroupNorm(2, 8),
            nn.MaxPool2d(2),
            nn.Conv2d(8, 8, 2),
            nn.InstanceNorm2d(8, affine=True),
        ),
        *(nn.ELU(), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(32, 5)),
    ),
}


def built(family):
    torch.manual_seed(0)
    return with_statistics(FAMILIES[family]())


def in_form(model, form, folder):
    images = torch.rand(4, 3, 12, 12)
    with warnings.catch_warnings(action="ignore"):
        if form == "exported":
            torch.export.save(torch.export.export(model, (images,)), folder / "model.pt2")
            return folder / "model.pt2"
        if form == "traced":
            return torch.jit.trace(model, images, check_trace=False)
        return torch.jit.script(model) if form == "scripted" else model
