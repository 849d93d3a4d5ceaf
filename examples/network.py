"""The example classifiers, for 28×28 grey images in [0, 1]."""

import warnings
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

FOLDER = Path(__file__).parent


def convolution(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs))


class Stage(nn.Module):
    """Halves the resolution, then adds a residual refinement."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = convolution(inputs, outputs, stride=2)
        self.refine = convolution(outputs, outputs)

    def forward(self, features: Tensor) -> Tensor:
        features = self.reduce(features).relu()
        refined: Tensor = features + self.refine(features)
        return refined.relu()


class Network(nn.Module):
    """A small residual network."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = convolution(1, 16)
        self.stages = nn.Sequential(Stage(16, 32), Stage(32, 64))
        self.head = nn.Linear(64, 10)

    def forward(self, images: Tensor) -> Tensor:
        features = self.stages(self.stem((images - 0.3) / 0.35).relu())
        logits: Tensor = self.head(features.mean((2, 3)))
        return logits


class SmallNetwork(nn.Sequential):
    """It trains four times as fast as `Network`, and with its dense layer it overfits sooner."""

    def __init__(self) -> None:
        features = (convolution(1, 16, stride=2), nn.ReLU(), convolution(16, 32, stride=2), nn.ReLU())
        super().__init__(*features, nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))


def weights_file(epoch: int) -> Path:
    return FOLDER / "weights" / f"epoch-{epoch:03}.safetensors"


def trained(epoch: int) -> Network:
    """The network as `train.py` left it after `epoch`, in evaluation mode."""
    network = Network()
    network.load_state_dict(load_file(weights_file(epoch)))
    return network.eval()


def export(epoch: int, folder: Path) -> Path:
    """Write that network as TorchScript, as a user would for an upload."""
    path = folder / f"epoch-{epoch:03}.pt"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with warnings.catch_warnings(action="ignore"):  # TorchScript is deprecated
            torch.jit.script(trained(epoch)).save(path)
    return path
