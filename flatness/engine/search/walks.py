"""The losses at evenly spaced weights. The search walks outwards, and starts each place where the last one ended."""

from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.search.ascent import better_of, climb, reached
from flatness.engine.search.objective import rows_of
from flatness.engine.search.points import Points, finite
from flatness.inputs.datasets.split import Array
from flatness.presets import following

SIDES = (-1, 1)


class _Spot(NamedTuple):
    """One batch at one place."""

    weights: Tensor
    points: Tensor
    losses: Tensor  # robust and clean


Places = Iterator[tuple[tuple[int, ...], _Spot]]


class Walks:
    """There are `half` places to each side of the reference. Results end in an axis of robust and clean loss."""

    def __init__(self, reference: Points, half: int, length: float) -> None:
        self._reference, self._objective, self._half, self._length = reference, reference.objective, half, length
        self._run = following(half)

    def line(self, direction: Tensor) -> Array:
        def places(rows: Tensor, centre: _Spot, side: int) -> Places:
            return (((step,), spot) for step, spot in self._outwards(rows, centre, direction, side))

        return self._mean_losses(places, 1)

    def plane(self, direction: Tensor, across: Tensor) -> Array:
        def places(rows: Tensor, centre: _Spot, side: int) -> Places:
            for step, spot in self._outwards(rows, centre, direction, side):
                for other_side in SIDES:
                    yield from (((step, other), each) for other, each in self._outwards(rows, spot, across, other_side))

        return self._mean_losses(places, 2)

    def _mean_losses(self, places: Callable[[Tensor, _Spot, int], Places], axes: int) -> Array:
        """Each batch walks each side by itself, so that no core waits for another."""
        reference, objective = self._reference, self._objective
        model = objective.runner.at(reference.model.weights, objective.runner.plan.largest_batch)

        def summed(part: tuple[Tensor, int]) -> Array:
            rows, side = part
            points = rows_of(reference.points, rows)
            both = (points, reference.margins[rows]), (objective.images(rows), reference.clean_margins[rows])
            losses = [reference.judged_losses(model, rows, *each, "walk") for each in both]
            centre = _Spot(reference.model.weights, points, torch.stack(losses))
            sums = np.zeros((*[2 * self._half + 1] * axes, 2))
            for place, spot in places(rows, centre, side):
                sums[place] = finite(spot.losses, self._length).sum(1)
            return sums

        parts = product(objective.rows.split(objective.runner.plan.largest_batch), SIDES)
        losses = np.asarray(sum(objective.runner.map(summed, parts)) / len(objective))
        # A random model had the same few draws at every place, so the centre shows their luck.
        losses += [reference.judged().mean_loss, reference.judged_clean.mean_loss] - losses[(self._half,) * axes]
        return losses

    def _outwards(self, rows: Tensor, centre: _Spot, direction: Tensor, side: int) -> Iterator[tuple[int, _Spot]]:
        """The places by their index. The centre goes with the positive side."""
        objective, spot, images = self._objective, centre, self._objective.images(rows)
        if side > 0:
            yield self._half, centre
        for step in range(side, side * (self._half + 1), side):
            weights = centre.weights.add(direction, alpha=step / self._half)
            model = objective.runner.at(weights, objective.runner.plan.largest_batch)
            found = climb(objective, model, rows, spot.points.clone(), self._run)
            clean = reached(objective, rows, images, model.logits(images))
            losses = [
                self._reference.judged_losses(model, rows, each.points, each.margins, "walk")
                for each in (better_of(found, clean), clean)
            ]
            spot = _Spot(weights, found.points, torch.stack(losses))
            yield self._half + step, spot
