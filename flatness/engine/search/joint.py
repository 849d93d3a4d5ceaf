"""Joint ascent on every example's δ and on one ν for them all."""

from functools import partial, reduce

import torch
from torch import Tensor

from flatness.engine.runner.engines import Want
from flatness.engine.runner.plan import minibatch_for
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import Ascent
from flatness.engine.search.ball import WeightBall
from flatness.engine.search.problem import Problem, cross_entropy, margins
from flatness.presets import Run, WorstSchedule


class JointAscent:
    """It starts at `points`, which it moves in place. By default that is the images, or for a `restart` anywhere."""

    def __init__(
        self, problem: Problem, ball: WeightBall, schedule: WorstSchedule, restart: int, points: Tensor | None = None
    ) -> None:
        self._problem, self._ball, self._schedule = problem, ball, schedule
        self.points = problem.images(problem.rows) if points is None else points
        self.shift = torch.zeros_like(problem.runner.weights)
        if schedule.first.random_start or restart:
            for rows in problem.rows.split(problem.runner.plan.batch):
                self.points[rows] = problem.random_start(rows, "joint", restart)
            self.shift = ball.draw_inside(problem.seed_for("joint", restart))
        self._velocity = torch.zeros_like(self.points, dtype=torch.bfloat16)  # only its direction matters
        self._gradient = torch.zeros_like(self.shift)
        self._margins = self.shift.new_zeros(len(problem))
        self._minibatch = schedule.minibatch or minibatch_for(len(problem))

    @property
    def model(self) -> Passes:
        return self._problem.runner.at(self._problem.runner.weights + self.shift)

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
        runner, count = self._problem.runner, len(self.points)
        batch = min(runner.plan.batch, minibatch)
        for start in range(0, count, minibatch):
            end, model = min(start + minibatch, count), runner.at(runner.weights + self.shift, batch)
            batches = (slice(first, min(first + batch, end)) for first in range(start, end, batch))
            gradients = runner.map(partial(self._move_points, model, size, momentum), batches)
            self._move_weights(reduce(Tensor.add_, gradients).nan_to_num_(0, 0, 0), (end - start) / count)
        return cross_entropy(self._margins).mean()

    def _move_points(self, model: Passes, size: float, momentum: float, rows: slice) -> Tensor:
        problem, points, velocity = self._problem, self.points[rows], self._velocity[rows].float()
        logits, gradient, weight_gradient = model.gradients(points, problem.goal(rows), Want.BOTH_GRADIENTS)
        Ascent(problem.threat, problem.images(rows), points, velocity, momentum).step(gradient, size)
        self._velocity[rows], self._margins[rows] = velocity, margins(logits, problem.labels[rows])
        return weight_gradient

    def _move_weights(self, gradient: Tensor, share_of_sweep: float) -> None:
        schedule, runner = self._schedule, self._problem.runner
        self._gradient.mul_(schedule.memory**share_of_sweep).add_(gradient)
        if schedule.weight_step is None:
            # The loss is nearly linear across so small a ball, so go straight to its edge.
            self.shift = self._ball.edge(self._gradient)
        else:
            step = WeightBall.around(runner.weights, runner.layers, schedule.weight_step).edge(self._gradient)
            self.shift = self._ball.project(self.shift + step)
