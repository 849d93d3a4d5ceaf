"""Where an attacker may move an image: a ball of radius ε around it, within [0, 1]. A module per row of `NORMS`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from flatness.engine.search.choosing import class_in

PIXELS = (1, 2, 3)
TINY = 1e-30


@dataclass(frozen=True)
class Threat(ABC):
    epsilon: float
    blur: float = 0.0  # the spread of the noise on each pixel, under which a run takes its first gradients
    patch_step: ClassVar[float] = 1.0  # the gradient-free search's step size, in ε
    leap: ClassVar[float] = 1.0  # the size of a single step that reaches the maximum of a linear loss
    is_sparse: ClassVar[bool] = False  # its best points move few pixels, and a run seldom changes which
    slack: ClassVar[float] = 0.0  # the share of ε by which a run's first points may lie outside. They are not scored.
    blurs: ClassVar[tuple[float, ...]] = ()  # those worth trying

    @abstractmethod
    def length(self, vectors: Tensor) -> Tensor: ...

    @abstractmethod
    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        """The step from `points` that gains most along `gradient`: in ε, for a step size of 1."""

    @abstractmethod
    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        """A function that moves points, in place, to the nearest that are allowed around `images`."""

    def blurred(self, points: Tensor, share: float, seed: int) -> Tensor:
        """Where to take a gradient. A model may ignore small changes of a pixel, while the threat allows large ones."""
        noise = torch.randn(points.shape[1:], generator=torch.Generator().manual_seed(seed))
        return points.add(noise.to(points.device), alpha=share * self.blur).clamp_(0, 1)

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


def threat_of(norm: str, epsilon: float) -> Threat:
    threat: Threat = class_in(__name__, norm, Threat)(epsilon)
    return threat
