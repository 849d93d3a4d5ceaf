from collections.abc import Callable

from torch import Tensor

from flatness.engine.search.threats import PIXELS, Threat


class Linf(Threat):
    patch_step = 2.0

    def length(self, vectors: Tensor) -> Tensor:
        return vectors.abs().amax(PIXELS, keepdim=True)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        return gradient.sign()

    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        low, high = (images - self.epsilon).clamp_min_(0), (images + self.epsilon).clamp_max_(1)
        return lambda points: points.clamp_(low, high)
