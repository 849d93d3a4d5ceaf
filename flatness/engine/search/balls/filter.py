import torch
from torch import Tensor

from flatness.engine.search.balls import WeightBall


class FilterBall(WeightBall):
    """Each output channel is a part (Li et al., 2018). A vector, such as a bias, is one filter."""

    def lengths(self, vector: Tensor) -> Tensor:
        return torch.cat([filters.norm(dim=1) for filters in self._filters(vector)])

    def scaled(self, vector: Tensor, factors: Tensor) -> Tensor:
        layers = self._filters(vector)
        pairs = zip(layers, factors.split([len(filters) for filters in layers]), strict=True)
        return torch.cat([(filters * own[:, None]).flatten() for filters, own in pairs])

    def _filters(self, vector: Tensor) -> list[Tensor]:
        return [layer.flatten(1) if layer.ndim > 1 else layer.view(1, -1) for layer in self.layers.split(vector)]
