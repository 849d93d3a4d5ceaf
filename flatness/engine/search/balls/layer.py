import torch
from torch import Tensor

from flatness.engine.search.balls import WeightBall


class LayerBall(WeightBall):
    """Each layer is a part, and so is each bias (Stutz et al., 2021)."""

    def lengths(self, vector: Tensor) -> Tensor:
        return torch.stack(torch._foreach_norm(vector.split(self.layers.sizes)))

    def scaled(self, vector: Tensor, factors: Tensor) -> Tensor:
        result = vector.clone()
        torch._foreach_mul_(result.split(self.layers.sizes), factors.unbind())
        return result
