"""Average-case flatness: how far the robust loss rises under a random ν."""

from collections.abc import Callable

from flatness.engine.measures.subject import Measured, Subject
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.draws import Draws
from flatness.engine.search.reference import Reference
from flatness.presets import AverageSchedule
from flatness.schema.figures import AverageFlatness
from flatness.statistics import Mean


def average_flatness(
    reference: Reference, ball: WeightBall, schedule: AverageSchedule, wants_more: Callable[[Draws], bool] | None = None
) -> Measured:
    """The mean of R(w + ν) − R(w) over random ν on the surface of `ball`."""
    draws = Draws(reference, ball, schedule)
    while len(draws.sweeps) < schedule.sweeps or (wants_more and wants_more(draws)):
        draws.sweep()
    rise = Mean.under_draws(draws.rises, draws.groups, draws.by_draw).estimate()
    figure = AverageFlatness(
        **dict(rise),
        radius=ball.radius,
        perturbed_loss=reference.mean_loss + rise.value,
        monte_carlo_error=draws.monte_carlo_error,
        draws=draws.count,
    )
    by_draw = {"average_flatness_by_draw": draws.by_draw} if schedule.shared_draws else {}
    return Measured(figure, {"average_flatness": draws.rises, "draw_group": draws.groups, **by_draw})


def measure(subject: Subject) -> Measured:
    settings, schedule, target = subject.settings, subject.schedule.average, subject.settings.monte_carlo_error

    def wants_more(draws: Draws) -> bool:
        if target is None or draws.monte_carlo_error <= target or len(draws.sweeps) >= settings.max_sweeps:
            return False
        sweeps = min(len(draws.sweeps) * (draws.monte_carlo_error / target) ** 2 + 1, settings.max_sweeps)
        subject.expect(schedule.passes * sweeps / schedule.sweeps)
        return True

    measured = average_flatness(subject.reference, subject.ball(settings.average_radius), schedule, wants_more)
    if target is not None:
        measured.figure.reached_target = measured.figure.monte_carlo_error <= target
    return measured


def passes(subject: Subject) -> float:
    return subject.schedule.average.passes
