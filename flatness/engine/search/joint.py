"""Joint ascent on every example's δ and on one ν for them all."""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.runner.executors import Want
from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Ascent
from flatness.engine.search.objective import Objective

Move = Callable[[Tensor, Tensor], Tensor]  # of ν and a minibatch's gradient: the next ν
Noisy = Callable[[Tensor, int], Tensor] | None  # of the weights and a minibatch's first row: where to take its gradient


class Worst(NamedTuple):
    shift: Tensor
    losses: Tensor  # of each example under it
    shortfall: float | None
    points: Tensor | None  # that give those losses, if the reference needs them

    def loss(self) -> float:
        return float(self.losses.mean())


class JointAscent:
    """Moves `points` in place, and `shift` by `move` after each `minibatch`."""

    def __init__(self, objective: Objective, points: Tensor, shift: Tensor, move: Move, minibatch: int) -> None:
        self._objective, self._move, self._minibatch = objective, move, minibatch
        self.points, self.shift = points, shift
        self._margins = shift.new_zeros(len(objective))

    @property
    def weights(self) -> Tensor:
        return self._objective.runner.weights + self.shift

    def sweep(
        self, size: float, target: int | None = None, *, moves_weights: bool = True, noise: Noisy = None
    ) -> float:
        """One step for every δ, towards any class or a `target`. Returns the mean loss that it saw on the way."""
        runner, count = self._objective.runner, len(self.points)
        want, minibatch = (Want.BOTH_GRADIENTS, self._minibatch) if moves_weights else (Want.INPUT_GRADIENT, count)
        for start in range(0, count, minibatch):
            end, model = min(start + minibatch, count), runner.at(noise(self.weights, start) if noise else self.weights)
            batches = [slice(first, min(first + model.size, end)) for first in range(start, end, model.size)]
            gradient = reduce(Tensor.add_, runner.map(partial(self._move_points, model, want, size, target), batches))
            del model  # before more copies of the weights are made
            if moves_weights:
                self.shift = self._move(self.shift, gradient.nan_to_num_(0, 0, 0))
        return float(self._objective.loss.of_margins(self._margins).mean())

    def _move_points(self, model: Passes, want: Want, size: float, target: int | None, rows: slice) -> Tensor:
        objective, points = self._objective, self.points[rows]
        goal = objective.goal(rows, None if target is None else torch.full_like(objective.labels[rows], target))
        logits, gradient, *weight_gradient = model.gradients(points, goal, want)
        Ascent(objective.threat, objective.images(rows), points).step(gradient, size)
        self._margins[rows] = objective.margins(logits, rows)
        return weight_gradient[0] if weight_gradient else logits.new_zeros(0)
