"""Average-case flatness: how far the robust loss rises under a random ν.

Most of the Monte Carlo error lies between draws of ν, so each small group of examples gets draws of its own. The loss
at the reference's points follows the searched loss closely and costs one forward pass, so it serves as a control
variate: further draws score only that, and correct for the luck of the draw that was searched.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.measures.rise import Scores, finite, pooled_rise
from flatness.engine.runner.plan import group_for
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import climb
from flatness.engine.search.ball import WeightBall
from flatness.engine.search.problem import cross_entropy, joined, margins
from flatness.engine.search.reference import Reference
from flatness.inputs.datasets.split import Array
from flatness.presets import AverageSchedule
from flatness.schema.figures import AverageFlatness
from flatness.statistics import Mean

# Sample sizes that get twice the draws per group. Larger ones have groups enough; smaller ones are for a quick look.
FEW_GROUPS = range(128, 512)


class AverageCase(NamedTuple):
    figure: AverageFlatness
    rises: Array
    groups: Array
    by_draw: Array | None  # where all examples share each draw


class Sweep(NamedTuple):
    searched: Array  # each example's rise under the first draw
    controls: Array  # examples × draws: the rise at the reference's point

    @property
    def rises(self) -> Array:
        return np.asarray(self.searched + (self.controls - self.controls[:, :1]).mean(1))


def average_case(
    reference: Reference,
    ball: WeightBall,
    radius: float,
    schedule: AverageSchedule,
    target_error: float | None = None,
    max_sweeps: int = 1,
    on_more: Callable[[float], None] = lambda sweeps: None,
) -> AverageCase:
    """With a `target_error`, sweep on until it is reached. `on_more` hears how many sweeps that is likely to take."""
    count = len(reference.problem)
    size = count if schedule.shared_draws else group_for(count)
    groups = np.arange(count) // size
    if count in FEW_GROUPS and schedule.controls:
        schedule = replace(schedule, controls=2 * schedule.controls + 1)
    sweeps = [_sweep(reference, ball, radius, schedule, size, number) for number in range(schedule.sweeps)]
    error = _monte_carlo_error(sweeps, groups)
    while target_error is not None and error > target_error and len(sweeps) < max_sweeps:
        on_more(min(len(sweeps) * (error / target_error) ** 2 + 1, max_sweeps))
        sweeps.append(_sweep(reference, ball, radius, schedule, size, len(sweeps)))
        error = _monte_carlo_error(sweeps, groups)
    table = np.array([sweep.rises for sweep in sweeps])
    rises, by_draw = table.mean(0), table.mean(1) if schedule.shared_draws else None
    estimate = Mean.under_draws(rises, groups, () if by_draw is None else by_draw).estimate()
    figure = AverageFlatness(
        **dict(estimate),
        radius=radius,
        perturbed_loss=float(reference.losses.double().mean()) + estimate.value,
        monte_carlo_error=error,
        draws=len(sweeps) * (int(groups[-1]) + 1) * (1 + schedule.controls),
        reached_target=None if target_error is None else error <= target_error,
    )
    return AverageCase(figure, rises, groups, by_draw)


def _sweep(
    reference: Reference, ball: WeightBall, radius: float, schedule: AverageSchedule, size: int, number: int
) -> Sweep:
    problem, runner = reference.problem, reference.problem.runner
    batch = runner.plan.batch if schedule.shared_draws else size
    lanes = 1 if schedule.shared_draws else min(runner.lanes(size), -(-len(problem) // size))

    def under(weights: list[Tensor]) -> Passes:
        return runner.at(torch.stack(weights) if lanes > 1 else weights[0], batch)

    unperturbed = under([runner.weights] * lanes)

    def work(first: int) -> tuple[Tensor, Tensor]:
        rows = torch.arange(first, min(first + batch * lanes, len(problem)), device=problem.labels.device)
        labels, known = problem.labels[rows], reference.points[first : first + len(rows)]

        def perturbed(draw: int) -> Passes:
            seeds = (problem.seed_for("average", number, first // size + lane, draw) for lane in range(lanes))
            return under([ball.draw(seed).add_(runner.weights) for seed in seeds])

        def loss(model: Passes, points: Tensor) -> Tensor:
            return cross_entropy(margins(model.logits(points), labels))

        model = perturbed(0)
        start = problem.random_start(rows, "average", number) if schedule.run.random_start else known.clone()
        reached = climb(problem, model, rows, start, schedule.run)
        scores = Scores(loss(model, known), cross_entropy(margins(reached.logits, labels)))
        before = loss(unperturbed, known)
        if schedule.pooled:
            rise = pooled_rise(scores, Scores(before, loss(unperturbed, reached.points)))
        else:
            rise = scores.at_found - before
        controls = (loss(perturbed(1 + draw), known) for draw in range(schedule.controls))
        return rise, torch.stack([scores.at_reference, *controls], 1) - before[:, None]

    results = joined(runner.map(work, range(0, len(problem), batch * lanes)))
    return Sweep(*(finite(result, radius) for result in results))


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
