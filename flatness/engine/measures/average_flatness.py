"""Average-case flatness: how far the robust loss rises under a random ν."""

from collections.abc import Callable
from functools import partial

import numpy as np

from flatness.engine.measures.subject import Measured, Subject
from flatness.engine.runner.plan import group_for
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.draws import Sweeps
from flatness.engine.search.levels import add_levels
from flatness.engine.search.points import Points
from flatness.engine.search.protocol import shared_draws
from flatness.presets import LIKELY_PASSES, Effort, Protocol, sweeps_of
from flatness.schema.figures import AverageFlatness
from flatness.statistics import Mean


def average_flatness(
    reference: Points,
    ball: WeightBall,
    preset: Effort | Protocol,
    sweeps: int,
    wants_more: Callable[[int, float], bool] = lambda sweeps, error: False,
) -> Measured:
    """The mean of R(w + ν) − R(w) over random ν on the surface of `ball`."""
    count, is_shared = len(reference.objective), isinstance(preset, Protocol)
    groups = np.arange(count) // (count if is_shared else group_for(count))
    sweep = (
        partial(shared_draws, reference, ball, preset)
        if isinstance(preset, Protocol)
        else Sweeps(reference, ball, preset).sweep
    )
    draws = [draw for number in range(sweeps) for draw in sweep(number)]
    while wants_more(sweeps, (levels := add_levels(draws, groups)).monte_carlo_error):
        draws, sweeps = draws + sweep(sweeps), sweeps + 1
    by_draw = np.array([draw.rises.mean() for draw in draws if is_shared])
    rise = Mean.under_draws(levels.rises, groups, by_draw, levels.depth_errors).estimate()
    figure = AverageFlatness(
        **dict(rise),
        radius=ball.radius,
        perturbed_loss=reference.judged().mean_loss + rise.value,
        shortfall=levels.shortfall,
        monte_carlo_error=levels.monte_carlo_error,
        draws=len(draws),
    )
    of_draws = (
        {"average_flatness_by_draw": by_draw} if is_shared else {"average_flatness_depth_errors": levels.depth_errors}
    )
    return Measured(figure, {"average_flatness": levels.rises, "draw_group": groups, **of_draws})


def measure(subject: Subject) -> Measured:
    settings, target = subject.settings, subject.settings.monte_carlo_error

    def wants_more(sweeps: int, error: float) -> bool:
        if target is None or error <= target or sweeps >= settings.max_sweeps:
            return False
        subject.expect(
            LIKELY_PASSES[settings.preset].average_sweep * min(sweeps * (error / target) ** 2 + 1, settings.max_sweeps)
        )
        return True

    ball = subject.ball(settings.average_radius)
    measured = average_flatness(subject.reference, ball, subject.preset, sweeps_of(settings), wants_more)
    if target is not None:
        measured.figure.reached_target = measured.figure.monte_carlo_error <= target
    return measured


def passes(subject: Subject) -> float:
    return LIKELY_PASSES[subject.settings.preset].average_sweep * sweeps_of(subject.settings)
