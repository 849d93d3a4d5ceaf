"""The baseline: the published protocol as an untuned PyTorch loop. It shares no code with the product.

python -m benchmarks.protocol MODEL.pt DATA.npz --epsilon 0.1 --examples 256 [--repeats 1]
"""

import argparse
import copy
import json
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, normalize

BATCH, STEPS, WEIGHT_STEP = 128, 20, 0.01


class Protocol:
    def __init__(self, model: nn.Module, images: Tensor, labels: Tensor, epsilon: float) -> None:
        self.model, self.epsilon = model, epsilon
        self.batches = list(zip(images.split(BATCH), labels.split(BATCH), strict=True))
        layers = (part for part in model.modules() if "Norm" not in getattr(part, "original_name", type(part).__name__))
        self.weights = [weight for part in layers for weight in part.parameters(recurse=False)]
        self.trained = copy.deepcopy([weight.detach() for weight in self.weights])

    def attack(self) -> tuple[Tensor, Tensor]:
        """PGD-20 from a random start: each example's highest loss, and whether it was ever misclassified."""
        highest, fooled = [], []
        for images, labels in self.batches:
            points, losses, wrong = self._start(images), [], []
            for step in range(STEPS + 1):
                with torch.set_grad_enabled(step < STEPS):
                    logits = self.model(points.requires_grad_())
                    loss = cross_entropy(logits, labels, reduction="none")
                losses.append(loss.detach())
                wrong.append(logits.argmax(1) != labels)
                if step < STEPS:
                    points = self._step(images, points, torch.autograd.grad(loss.sum(), points)[0])
            highest.append(torch.stack(losses).amax(0))
            fooled.append(torch.stack(wrong).any(0))
        return torch.cat(highest), torch.cat(fooled)

    def average(self, radius: float) -> float:
        self.shift([radius * _direction(torch.randn_like(weight), weight) for weight in self.trained])
        return float(self.attack()[0].mean())

    def worst(self, radius: float) -> float:
        shifts = [float(torch.rand(())) * radius * _direction(torch.randn_like(w), w) for w in self.trained]
        points = [self._start(images) for images, _ in self.batches]
        self.shift(shifts)
        for _ in range(STEPS):
            for number, (images, labels) in enumerate(self.batches):
                loss = cross_entropy(self.model(points[number].requires_grad_()), labels)
                for_points, *for_weights = torch.autograd.grad(loss, [points[number], *self.weights])
                points[number] = self._step(images, points[number], for_points)
                for shift, gradient, weight in zip(shifts, for_weights, self.trained, strict=True):
                    shift += WEIGHT_STEP * _direction(gradient, weight)
                    shift *= (radius * weight.norm() / shift.norm().clamp_min(1e-30)).clamp_max(1)
                self.shift(shifts)
        with torch.no_grad():
            logits = torch.cat([self.model(batch) for batch in points])
        return float(cross_entropy(logits, torch.cat([labels for _, labels in self.batches])))

    @torch.no_grad()
    def shift(self, shifts: list[Tensor]) -> None:
        for weight, trained, shift in zip(self.weights, self.trained, shifts, strict=True):
            weight.copy_(trained + shift)

    def _start(self, images: Tensor) -> Tensor:
        noise = normalize(torch.randn_like(images).flatten(1), torch.inf) * torch.rand_like(images[:, :1, 0, 0])
        return (images + self.epsilon * noise.view_as(images)).clamp(0, 1)

    def _step(self, images: Tensor, points: Tensor, gradient: Tensor) -> Tensor:
        moved = points.detach() + 0.007 / (8 / 255) * self.epsilon * gradient.sign()
        return (images + (moved - images).clamp(-self.epsilon, self.epsilon)).clamp(0, 1)


def _direction(vector: Tensor, weight: Tensor) -> Tensor:
    """`vector`, as long as `weight`."""
    return normalize(vector.flatten(), dim=0, eps=1e-30).view_as(vector) * torch.linalg.vector_norm(weight)  # type: ignore[no-any-return]


def load(model: str, data: str, examples: int, device: str = "cpu") -> tuple[nn.Module, Tensor, Tensor]:
    arrays = np.load(data)
    images, labels = (torch.from_numpy(arrays[name][:examples]).to(device) for name in "xy")
    with warnings.catch_warnings(action="ignore"):
        module = torch.jit.load(model, map_location=device).eval()
    for _ in range(3):  # TorchScript optimises during its first calls, which is no part of the protocol
        torch.autograd.backward(module((images[:BATCH] / 255).requires_grad_()).sum())
    return module, images / 255, labels.long()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    for name, default in {"epsilon": 8 / 255, "examples": 1000, "repeats": 10, "device": "cpu"}.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    protocol, seconds = (
        Protocol(*load(options.model, options.data, options.examples, options.device), options.epsilon),
        {},
    )

    def repeated(name: str, work: Callable[[], object]) -> Tensor:
        started = time.perf_counter()
        results = torch.tensor([work() for _ in range(options.repeats)])
        seconds[name] = time.perf_counter() - started
        return results

    reference = repeated("robust_loss", lambda: [part.float().tolist() for part in protocol.attack()]).amax(0).mean(1)
    average, worst = (
        repeated("average", lambda: protocol.average(0.5)),
        repeated("worst", lambda: protocol.worst(0.003)),
    )
    figures = {
        "robust_loss": reference[0],
        "robust_error": reference[1],
        "average_loss": average.mean(),
        "worst_loss": worst.max(),
    }
    if len(average) > 1:
        figures["average_loss_standard_error"] = average.std() / len(average) ** 0.5
    print(json.dumps({name: float(value) for name, value in figures.items()} | {"seconds": seconds}))


if __name__ == "__main__":
    main()
