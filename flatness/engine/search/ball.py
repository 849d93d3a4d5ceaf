"""Where the weights may move: each layer by a share of its own norm."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from flatness.engine.model.layers import Layers


@dataclass(frozen=True)
class WeightBall:
    layers: Layers
    radii: Tensor  # by layer

    @classmethod
    def around(cls, weights: Tensor, layers: Layers, radius: float) -> Self:
        return cls(layers, radius * layers.norms(weights))

    def only(self, layer: int) -> "WeightBall":
        return WeightBall(self.layers, self.radii * (torch.arange(len(self.radii), device=self.radii.device) == layer))

    def edge(self, direction: Tensor) -> Tensor:
        """`direction`, with each layer scaled to its radius. A layer that is zero stays so."""
        norms = self.layers.norms(direction)
        return self.layers.scaled(direction, (self.radii / norms).where(norms > 1e-30, 0))

    def project(self, shift: Tensor) -> Tensor:
        return self.layers.scaled(shift, (self.radii / self.layers.norms(shift).clamp_min(1e-30)).clamp_max(1))

    def draw(self, seed: int) -> Tensor:
        """A random ν on the surface."""
        generator = torch.Generator(self.radii.device).manual_seed(seed)
        return self.edge(torch.randn(sum(self.layers.sizes), generator=generator, device=self.radii.device))

    def draw_inside(self, seed: int) -> Tensor:
        """A random ν whose length in each layer is uniform up to the radius."""
        shares = torch.rand(len(self.radii), generator=torch.Generator().manual_seed(seed + 1))
        return self.layers.scaled(self.draw(seed), shares.to(self.radii.device))
