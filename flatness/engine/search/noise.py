"""Gaussian vectors as long as the weights, at next to no cost."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from flatness.engine.model.layers import Layers

SPARE = 2**19
MANY = 2**24  # weights, from which another vector of their length is worth saving


class Noise:
    """Each vector is a window on one stock of numbers, at a random place and with a random sign.

    So each is exactly Gaussian, and no two are correlated. Drawing one afresh takes as long as a small model's pass.
    """

    def __init__(self, weights: Tensor, layers: Layers, seed: int, *, by_element: bool = False) -> None:
        self._weights, self._layers, self._by_element = weights, layers, by_element
        places = min(len(weights), MANY) + SPARE
        stock = torch.randn(len(weights) + places, generator=torch.Generator().manual_seed(seed))
        self._stock = stock.to(weights.device)

    def normals(self, seed: int) -> Tensor:
        return self._window(seed) if seed % 2 else -self._window(seed)

    def added_to(self, weights: Tensor, radius: float, seed: int, *, wakes: bool = False) -> Tensor:
        """`weights`, with noise of about `radius` times each filter's length, or each layer's if it `wakes` units.

        A filter that has decayed to nothing may lie before a batch norm's gain of hundreds, and would drown the rest.
        """
        sizes = self._weights if self._by_element else self._by_layer if wakes else self._by_filter
        value = radius if seed % 2 else -radius
        if isinstance(sizes, Tensor):
            return torch.addcmul(weights, self._window(seed), sizes, value=value)
        noisy = weights.clone()
        layers = zip(noisy.split(self._layers.sizes, -1), self._window(seed).split(self._layers.sizes), strict=True)
        for (layer, normals), rows in zip(layers, sizes, strict=True):
            layer.unflatten(-1, rows.shape).addcmul_(normals.view(rows.shape), rows, value=value)
        return noisy

    def _window(self, seed: int) -> Tensor:
        return self._stock.narrow(0, seed // 2 % (len(self._stock) - len(self._weights)), len(self._weights))

    @cached_property
    def _by_layer(self) -> Tensor | list[Tensor]:
        return self._spreads(lambda layer: layer.reshape(1, -1))

    @cached_property
    def _by_filter(self) -> Tensor | list[Tensor]:
        return self._spreads(lambda layer: layer.reshape(len(layer) if layer.ndim > 1 else 1, -1))

    def _spreads(self, as_rows: Callable[[Tensor], Tensor]) -> Tensor | list[Tensor]:
        """For each weight, the root mean square of its row. One vector is quicker, and a view a layer takes no room."""
        parts = (as_rows(layer) for layer in self._layers.split(self._weights))
        spreads = [rows.square().mean(1, True).sqrt().expand_as(rows) for rows in parts]
        return spreads if len(self._weights) > MANY else torch.cat([self._weights[:0], *map(torch.flatten, spreads)])
