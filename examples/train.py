"""Adversarial training on 1,000 Fashion-MNIST images: so few that the network overfits robustly.

    python -m examples.train

writes the two epochs that the demo compares to `examples/weights/`.
"""

from collections.abc import Iterator

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.optim.lr_scheduler import LRScheduler, MultiStepLR

from examples.methods import Method, plain
from examples.network import FOLDER, Network, weights_file

TRAIN_DATA = FOLDER / "fashion-mnist" / "train.npz"
EPSILON = 0.1
BATCH = 50
KEPT_EPOCHS = (30, 100)


def batches() -> Iterator[tuple[Tensor, Tensor]]:
    """One epoch of images and labels, shuffled."""
    with np.load(TRAIN_DATA) as data:
        images, labels = torch.from_numpy(data["x"]) / 255, torch.from_numpy(data["y"]).long()
    for batch in torch.randperm(len(labels)).split(BATCH):
        yield images[batch], labels[batch]


def stepped_sgd(network: nn.Module, milestones: list[int]) -> LRScheduler:
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    return MultiStepLR(optimiser, milestones, gamma=0.2)


def train(
    network: nn.Module, schedule: LRScheduler, epochs: int, epsilon: float = EPSILON, method: Method = plain
) -> Iterator[int]:
    """Yield the number of each epoch as it ends."""
    for epoch in range(1, epochs + 1):
        for images, labels in batches():
            schedule.optimizer.zero_grad()
            method(network, images, labels, epsilon).backward()
            schedule.optimizer.step()
        schedule.step()
        yield epoch


def main() -> None:
    torch.manual_seed(0)
    network = Network()
    for epoch in train(network, stepped_sgd(network, [25, 80]), max(KEPT_EPOCHS)):
        if epoch in KEPT_EPOCHS:
            save_file(network.state_dict(), weights_file(epoch))


if __name__ == "__main__":
    main()
