"""Joint ascent on every example's δ and on one ν for them all.

The worst ν is of one of two kinds. Where the loss is curved, it favours some classes, and each δ must be free to turn
towards those while ν takes shape: that ascent starts at the images. Where it is nearly linear, it is the gradient at
the reference's points: that ascent starts there, and goes on only if its first sweep promises as much.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor

from flatness.engine.runner.executors import Want
from flatness.engine.runner.plan import minibatch_for
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import Ascent
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.objective import Objective
from flatness.engine.search.reference import Reference
from flatness.engine.search.rise import Scores, finite, pooled_rise
from flatness.inputs.datasets.split import Array
from flatness.presets import Run, WorstSchedule

PROMISING = 0.75  # of the first ascent's rise. Curvature and further steps add to a first-order figure.


def rises_under_ascents(reference: Reference, ball: WeightBall, schedule: WorstSchedule) -> Iterator[Array]:
    """Each example's rise, under the ν of each ascent."""
    objective = reference.objective
    # Pooling scores these in the very batches that it scores under ν, so that they cancel to the last digit.
    unperturbed = objective.losses(reference.model, reference.points) if schedule.pooled else None

    def rises_of(ascent: JointAscent) -> Array:
        model = ascent.model
        found = objective.losses(model, ascent.points)
        if unperturbed is None:
            return finite(found - reference.losses, ball.radius)
        perturbed = Scores(objective.losses(model, reference.points), found)
        rises = pooled_rise(perturbed, Scores(unperturbed, objective.losses(reference.model, ascent.points)))
        return finite(rises, ball.radius)

    for restart in range(schedule.restarts):
        ascent = JointAscent(objective, ball, schedule, restart)
        ascent.climb(schedule.first)
        yield (rises := rises_of(ascent))
    if run := schedule.from_reference:
        ascent = JointAscent(objective, ball, schedule, 0, reference.points.clone())
        if ascent.survey(run.sizes[0]) > PROMISING * rises.mean():
            ascent.climb(run)
            yield rises_of(ascent)


class JointAscent:
    """It starts at `points`, which it moves in place. By default that is the images, or for a `restart` anywhere."""

    def __init__(
        self,
        objective: Objective,
        ball: WeightBall,
        schedule: WorstSchedule,
        restart: int,
        points: Tensor | None = None,
    ) -> None:
        self._objective, self._ball, self._schedule = objective, ball, schedule
        self.points = objective.images(objective.rows) if points is None else points
        self.shift = torch.zeros_like(objective.runner.weights)
        if schedule.first.random_start or restart:
            for rows in objective.rows.split(objective.runner.plan.batch):
                self.points[rows] = objective.random_start(rows, "joint", restart)
            self.shift = ball.draw_inside(objective.seed_for("joint", restart))
        self._velocity = torch.zeros_like(self.points, dtype=torch.bfloat16)  # only its direction matters
        self._gradient = torch.zeros_like(self.shift)
        self._margins = self.shift.new_zeros(len(objective))
        self._minibatch = schedule.minibatch or minibatch_for(len(objective))

    @property
    def model(self) -> Passes:
        return self._objective.runner.at(self._objective.runner.weights + self.shift)

    def climb(self, first: Run) -> None:
        """`first`, and further runs while the loss still rises fast."""
        schedule = self._schedule
        for run in (first, *[schedule.further] * schedule.most_further):
            *_, before, last = (self._sweep(size, run.momentum, self._minibatch) for size in run.sizes)
            if not last > before * (1 + schedule.tolerance):
                break

    def survey(self, size: float) -> float:
        """One sweep in which ν moves only at the end. Returns the rise that this ν gives to first order."""
        self._sweep(size, self._schedule.first.momentum, len(self.points))
        return float(self.shift @ self._gradient) / len(self.points)

    def _sweep(self, size: float, momentum: float, minibatch: int) -> Tensor:
        """One step for every δ. Returns the loss as the search saw it on the way."""
        runner, count = self._objective.runner, len(self.points)
        batch = min(runner.plan.batch, minibatch)
        for start in range(0, count, minibatch):
            end, model = min(start + minibatch, count), runner.at(runner.weights + self.shift, batch)
            batches = (slice(first, min(first + batch, end)) for first in range(start, end, batch))
            gradients = runner.map(partial(self._move_points, model, size, momentum), batches)
            self._move_weights(reduce(Tensor.add_, gradients).nan_to_num_(0, 0, 0), (end - start) / count)
        return self._objective.loss.of_margins(self._margins).mean()

    def _move_points(self, model: Passes, size: float, momentum: float, rows: slice) -> Tensor:
        objective, points, velocity = self._objective, self.points[rows], self._velocity[rows].float()
        logits, gradient, weight_gradient = model.gradients(points, objective.goal(rows), Want.BOTH_GRADIENTS)
        Ascent(objective.threat, objective.images(rows), points, velocity, momentum).step(gradient, size)
        self._velocity[rows], self._margins[rows] = velocity, objective.margins(logits, rows)
        return weight_gradient

    def _move_weights(self, gradient: Tensor, share_of_sweep: float) -> None:
        schedule = self._schedule
        self._gradient.mul_(schedule.memory**share_of_sweep).add_(gradient)
        if schedule.weight_step is None:
            # The loss is nearly linear across so small a ball, so go straight to its edge.
            self.shift = self._ball.edge(self._gradient)
        else:
            step = replace(self._ball, radius=schedule.weight_step).edge(self._gradient)
            self.shift = self._ball.project(self.shift + step)
