"""Where an attacker may move an image: a ball of radius ε around it, within [0, 1]."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

PIXELS = (1, 2, 3)
TINY = 1e-30


@dataclass(frozen=True)
class Threat(ABC):
    epsilon: float
    patch_step: ClassVar[float]  # for the gradient-free search, in ε

    @abstractmethod
    def length(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def steepest(self, gradient: Tensor) -> Tensor:
        """The step that gains most along `gradient`, for a step size of 1."""

    @abstractmethod
    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        """A function that moves points, in place, to the nearest that are allowed around `images`."""

    def random_start(self, images: Tensor, seeds: list[int]) -> Tensor:
        """A Gaussian direction whose length is uniform up to ε. Each image has its own seed."""
        directions, shares = torch.empty(images.shape), torch.empty(len(images), 1, 1, 1)
        generator = torch.Generator()
        for direction, share, seed in zip(directions, shares, seeds, strict=True):
            direction.normal_(generator=generator.manual_seed(seed))
            share.uniform_(generator=generator)
        points = images + (directions * (shares * self.epsilon / self.length(directions))).to(images.device)
        self.projection(images)(points)
        return points


class Linf(Threat):
    patch_step = 2.0

    def length(self, vectors: Tensor) -> Tensor:
        return vectors.abs().amax(PIXELS, keepdim=True)

    def steepest(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        low, high = (images - self.epsilon).clamp_min_(0), (images + self.epsilon).clamp_max_(1)
        return lambda points: points.clamp_(low, high)


class L2(Threat):
    patch_step = 0.3

    def length(self, vectors: Tensor) -> Tensor:
        return vectors.square().sum(PIXELS, keepdim=True).sqrt()

    def steepest(self, gradient: Tensor) -> Tensor:
        # The projection takes back much of a step, where in L∞ it takes back nothing until a pixel meets its bound.
        return gradient * (2 / self.length(gradient).clamp_min(TINY))

    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        low, high = -images, 1 - images

        def project(points: Tensor) -> None:
            # Clipping to [0, 1] frees some of ε for the other pixels. Each round hands it on, and stays in the ball.
            shift = points - images
            scale = (self.epsilon / self.length(shift).clamp_min(TINY)).clamp_max(1)
            for _ in range(3):
                clipped = (scale * shift).clamp(low, high)
                is_free = clipped == scale * shift
                room = (self.epsilon**2 - self.length(clipped * ~is_free) ** 2).clamp_min(0).sqrt()
                scale = (room / self.length(shift * is_free).clamp_min(TINY)).clamp_max(1).maximum(scale)
            shift = (scale * shift).clamp(low, high)
            shift *= (self.epsilon / self.length(shift).clamp_min(TINY)).clamp_max(1)  # against rounding
            points.copy_((images + shift).clamp_(0, 1))

        return project


def threat_of(norm: str, epsilon: float) -> Threat:
    return Linf(epsilon) if norm == "linf" else L2(epsilon)
