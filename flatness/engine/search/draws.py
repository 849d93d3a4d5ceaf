"""The robust loss under random ν.

Most of the Monte Carlo error lies between draws of ν, so each small group of examples gets draws of its own. The loss
at the reference's points follows the searched loss closely and costs one forward pass, so it serves as a control
variate: further draws score only that, and correct for the luck of the draw that was searched.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.runner.plan import group_for
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import climb
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.objective import joined
from flatness.engine.search.reference import Reference
from flatness.engine.search.rise import Scores, finite, pooled_rise
from flatness.inputs.datasets.split import Array
from flatness.presets import AverageSchedule
from flatness.statistics import Mean

# Sample sizes that get twice the draws per group. Larger ones have groups enough; smaller ones are for a quick look.
FEW_GROUPS = range(128, 512)


class Sweep(NamedTuple):
    searched: Array  # each example's rise under the first draw
    controls: Array  # examples × draws: the rise at the reference's point

    @property
    def rises(self) -> Array:
        return np.asarray(self.searched + (self.controls - self.controls[:, :1]).mean(1))


class Draws:
    """Sweeps of the sample, each under new draws of ν."""

    def __init__(self, reference: Reference, ball: WeightBall, schedule: AverageSchedule) -> None:
        count = len(reference.objective)
        if count in FEW_GROUPS and schedule.controls:
            schedule = replace(schedule, controls=2 * schedule.controls + 1)
        self._reference, self._ball, self._schedule = reference, ball, schedule
        self._size = count if schedule.shared_draws else group_for(count)
        self.groups = np.arange(count) // self._size
        self.sweeps: list[Sweep] = []

    def sweep(self) -> None:
        self.sweeps.append(_sweep(self._reference, self._ball, self._schedule, self._size, len(self.sweeps)))

    @property
    def count(self) -> int:
        return len(self.sweeps) * (int(self.groups[-1]) + 1) * (1 + self._schedule.controls)

    @property
    def rises(self) -> Array:
        """Of each example."""
        return np.asarray(np.mean([sweep.rises for sweep in self.sweeps], 0))

    @property
    def by_draw(self) -> Array:
        """Where all examples share each draw: their mean rise under each. Else empty."""
        return np.array([sweep.rises.mean() for sweep in self.sweeps if self._schedule.shared_draws])

    @property
    def monte_carlo_error(self) -> float:
        return _monte_carlo_error(self.sweeps, self.groups)


def _sweep(reference: Reference, ball: WeightBall, schedule: AverageSchedule, size: int, number: int) -> Sweep:
    objective, runner = reference.objective, reference.objective.runner
    batch = runner.plan.batch if schedule.shared_draws else size
    lanes = 1 if schedule.shared_draws else min(runner.lanes(size), -(-len(objective) // size))

    def under(weights: list[Tensor]) -> Passes:
        return runner.at(torch.stack(weights) if lanes > 1 else weights[0], batch)

    unperturbed = under([runner.weights] * lanes)

    def work(first: int) -> tuple[Tensor, Tensor]:
        rows = torch.arange(first, min(first + batch * lanes, len(objective)), device=objective.labels.device)
        known = reference.points[first : first + len(rows)]

        def perturbed(draw: int) -> Passes:
            seeds = (objective.seed_for("average", number, first // size + lane, draw) for lane in range(lanes))
            return under([ball.draw(seed).add_(runner.weights) for seed in seeds])

        def loss(model: Passes, points: Tensor) -> Tensor:
            return objective.loss.of_margins(objective.margins(model.logits(points), rows))

        model = perturbed(0)
        start = objective.random_start(rows, "average", number) if schedule.run.random_start else known.clone()
        reached = climb(objective, model, rows, start, schedule.run)
        scores = Scores(loss(model, known), objective.loss.of_margins(reached.margins))
        before = loss(unperturbed, known)
        if schedule.pooled:
            rise = pooled_rise(scores, Scores(before, loss(unperturbed, reached.points)))
        else:
            rise = scores.at_found - before
        controls = (loss(perturbed(1 + draw), known) for draw in range(schedule.controls))
        return rise, torch.stack([scores.at_reference, *controls], 1) - before[:, None]

    results = joined(runner.map(work, range(0, len(objective), batch * lanes)))
    return Sweep(*(finite(result, ball.radius) for result in results))


def _monte_carlo_error(sweeps: list[Sweep], groups: Array) -> float:
    """The standard error for this very sample: what another seed would change."""

    def totals(values: Array) -> Array:
        return np.asarray(np.add.reduceat(values, np.flatnonzero(np.diff(groups, prepend=-1))) / len(groups))

    if len(sweeps) > 1:
        return float(np.sqrt(np.var([totals(sweep.rises) for sweep in sweeps], 0, ddof=1).sum() / len(sweeps)))
    # One sweep's estimate is the search's gain over the control, plus the control's mean over its draws. The control
    # shows its own spread within each group. The gain is seen once per group, so its spread is taken between them.
    # That adds the examples' own differences, and errs high by a few percent.
    (searched, controls), draws = sweeps[0], sweeps[0].controls.shape[1]
    control = totals(controls)
    gain = searched - controls[:, 0]
    luck = control[:, 0] - control[:, 1:].mean(1)
    covariance = float(np.sum(totals(gain - gain.mean()) * luck))
    variance = Mean.of(gain, groups).standard_error ** 2 + (control.var(1, ddof=1).sum() + 2 * covariance) / draws
    return float(np.sqrt(max(variance, 0)))
