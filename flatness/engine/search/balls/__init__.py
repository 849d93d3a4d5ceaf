"""Where the weights may move: each of their parts by a share of its own length. A module for each row of `SCALINGS`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import torch
from torch import Tensor

from flatness.engine.model.layers import Layers
from flatness.engine.search.choosing import class_in


@dataclass(frozen=True)
class WeightBall(ABC):
    """‖ν_p‖ ≤ radius × ‖w_p‖ for each part p."""

    weights: Tensor
    layers: Layers
    radius: float
    is_by_element: ClassVar[bool] = False  # the search's own weight noise is then too, or it would undo the invariance

    @abstractmethod
    def lengths(self, vector: Tensor) -> Tensor:
        """Of each part of a vector like the weights."""

    @abstractmethod
    def scaled(self, vector: Tensor, factors: Tensor) -> Tensor:
        """`vector`, with each part multiplied by its own factor."""

    @cached_property
    def radii(self) -> Tensor:
        return self.radius * self.lengths(self.weights)

    @cached_property
    def has_room(self) -> Tensor:
        return self.radii.any()

    def only(self, layer: int) -> Self:
        """The same ball, with every other layer held still."""
        weights = torch.zeros_like(self.weights)
        self.layers.split(weights)[layer].copy_(self.layers.split(self.weights)[layer])
        return replace(self, weights=weights)

    def edge(self, direction: Tensor) -> Tensor:
        """The ν that goes furthest along `direction`. A part that is zero stays so."""
        lengths = self.lengths(direction)
        if lengths.isinf().any():  # the squares overflowed, and only each part's direction counts
            direction = self.scaled(direction.nan_to_num(), torch.where(lengths.isinf(), 2.0**-80, 1.0))
            lengths = self.lengths(direction)
        return self._stretched(direction, lengths)

    def _stretched(self, direction: Tensor, lengths: Tensor) -> Tensor:
        return self.scaled(direction, (self.radii / lengths).where(lengths > 1e-30, 0))

    def project(self, shift: Tensor) -> Tensor:
        return self.scaled(shift, (self.radii / self.lengths(shift).clamp_min(1e-30)).clamp_max(1))

    def draw(self, normals: Tensor) -> Tensor:
        """A random ν, from a vector of standard normals: on the surface."""
        return self._stretched(normals, self.lengths(normals))  # on a GPU, the test in `edge` is a wait

    def draw_inside(self, normals: Tensor, seed: int) -> Tensor:
        """A random ν whose length in each part is uniform up to the radius."""
        shares = torch.rand(len(self.radii), generator=torch.Generator().manual_seed(seed))
        return self.scaled(self.edge(normals), shares.to(self.weights.device))


def ball_of(scaling: str, weights: Tensor, layers: Layers, radius: float) -> WeightBall:
    ball: WeightBall = class_in(__name__, scaling, WeightBall)(weights, layers, radius)
    return ball
