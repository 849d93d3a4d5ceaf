"""Adversarial training on 1,000 Fashion-MNIST images: so few that the network overfits robustly.

    python -m examples.train

writes the two epochs that the demo compares to `examples/weights/`.
"""

from collections.abc import Iterator

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from examples.network import FOLDER, Network, weights_file

EPSILON = 0.1
ATTACK_STEPS = 4
BATCH = 50
KEPT_EPOCHS = (30, 100)


def attacked(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    low, high = (images - epsilon).clamp_min(0), (images + epsilon).clamp_max(1)
    points = torch.lerp(low, high, torch.rand_like(images))
    for _ in range(ATTACK_STEPS if epsilon else 0):
        (gradient,) = torch.autograd.grad(cross_entropy(network(points.requires_grad_()), labels), points)
        points = (points.detach() + epsilon / 2 * gradient.sign()).clamp(low, high)
    return points


def train(
    network: nn.Module, schedule: torch.optim.lr_scheduler.LRScheduler, epochs: int, epsilon: float = EPSILON
) -> Iterator[int]:
    """Train against PGD, and yield the number of each epoch as it ends."""
    data = np.load(FOLDER / "fashion-mnist" / "train.npz")
    images, labels = torch.from_numpy(data["x"]) / 255, torch.from_numpy(data["y"]).long()
    for epoch in range(1, epochs + 1):
        for batch in torch.randperm(len(labels)).split(BATCH):
            points = attacked(network.eval(), images[batch], labels[batch], epsilon)
            schedule.optimizer.zero_grad()
            torch.autograd.backward(cross_entropy(network.train()(points), labels[batch]))
            schedule.optimizer.step()
        schedule.step()
        yield epoch


def main() -> None:
    torch.manual_seed(0)
    network = Network()
    optimiser = torch.optim.SGD(network.parameters(), lr=0.05, momentum=0.9, weight_decay=5e-4)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimiser, milestones=[25, 80], gamma=0.2)
    for epoch in train(network, schedule, max(KEPT_EPOCHS)):
        if epoch in KEPT_EPOCHS:
            save_file(network.state_dict(), weights_file(epoch))


if __name__ == "__main__":
    main()
