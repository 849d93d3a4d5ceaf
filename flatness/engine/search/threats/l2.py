from collections.abc import Callable

from torch import Tensor

from flatness.engine.search.threats import PIXELS, TINY, Threat


class L2(Threat):
    patch_step = 0.3
    blurs = (0, 0.05, 0.15, 0.4)

    def length(self, vectors: Tensor) -> Tensor:
        return vectors.square().sum(PIXELS, keepdim=True).sqrt()

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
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
