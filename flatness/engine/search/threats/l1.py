from collections.abc import Callable

import torch
from torch import Tensor

from flatness.engine.search.threats import PIXELS, TINY, Threat

STRIDE = 1.5  # how far a step of size 1 moves the steepest pixel, before the projection takes most of that back
HALVINGS = 10


class L1(Threat):
    """The best points move a few pixels as far as [0, 1] allows, so the box matters throughout."""

    is_sparse, leap, slack = True, 50, 1.5
    blurs = (0.04, 0.1, 0.25, 0.5)

    def length(self, vectors: Tensor) -> Tensor:
        return vectors.abs().sum(PIXELS, keepdim=True)

    def steepest(self, gradient: Tensor, points: Tensor) -> Tensor:
        # A pixel that is black already cannot get darker, and must not set the pace for the others.
        free = torch.where(gradient > 0, points < 1, points > 0)
        pace = (gradient * free).abs_().amax(PIXELS, keepdim=True).clamp_min_(TINY)
        return (gradient / pace).clamp_(-1, 1).mul_(STRIDE / max(self.epsilon, 1e-9))

    def projection(self, images: Tensor) -> Callable[[Tensor], object]:
        headroom = 1 - images

        def project(points: Tensor) -> None:
            shift = points - images
            room = torch.where(shift > 0, headroom, images)
            points.copy_(torch.addcmul(images, self._shrunk(shift.abs(), room), shift.sign()).clamp_(0, 1))

        return project

    def _shrunk(self, sizes: Tensor, room: Tensor) -> Tensor:
        """The nearest point takes one amount off every move. Bisection brackets that, and a line does the rest."""

        def less(amount: Tensor) -> Tensor:
            return (sizes - amount).clamp_min_(0).clamp_max_(room)

        width = sizes.amax(PIXELS, keepdim=True)
        low = torch.zeros_like(width)
        for _ in range(HALVINGS):
            width = width / 2
            low = low + width * (less(low + width).sum(PIXELS, keepdim=True) > self.epsilon)
        outer, inner = less(low), less(low + width)
        over, under = (each.sum(PIXELS, keepdim=True) for each in (outer, inner))
        return inner.lerp_(outer, ((self.epsilon - under) / (over - under).clamp_min_(TINY)).clamp_(0, 1))
