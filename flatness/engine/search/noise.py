"""Gaussian vectors as long as the weights, at next to no cost."""

from functools import cached_property

import torch
from torch import Tensor

from flatness.engine.model.layers import Layers

SPARE = 2**19


class Noise:
    """Each vector is a window on one stock of numbers, at a random place and with a random sign.

    So each is exactly Gaussian, and no two are correlated. Drawing one afresh takes as long as a small model's pass.
    """

    def __init__(self, weights: Tensor, layers: Layers, seed: int) -> None:
        self._weights, self._layers = weights, layers
        stock = torch.randn(2 * len(weights) + SPARE, generator=torch.Generator().manual_seed(seed))
        self._stock = stock.to(weights.device)

    def normals(self, seed: int) -> Tensor:
        return self._window(seed) if seed % 2 else -self._window(seed)

    def added_to(self, weights: Tensor, radius: float, seed: int) -> Tensor:
        """`weights`, with noise of about `radius` times each layer's length."""
        return torch.addcmul(weights, self._window(seed), self._sizes, value=radius if seed % 2 else -radius)

    def _window(self, seed: int) -> Tensor:
        return self._stock.narrow(0, seed // 2 % (len(self._weights) + SPARE), len(self._weights))

    @cached_property
    def _sizes(self) -> Tensor:
        sizes = torch.empty_like(self._weights)
        for own, layer in zip(self._layers.split(sizes), self._layers.split(self._weights), strict=True):
            own.fill_(layer.square().mean().sqrt())
        return sizes
