"""Worst-case flatness: how far the robust loss can rise when the weights move within a ball."""

from flatness.engine.measures.subject import Measured, Subject
from flatness.engine.search import protocol
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.joint import Worst
from flatness.engine.search.objective import exported
from flatness.engine.search.points import Points, rises
from flatness.engine.search.worst import ascents
from flatness.presets import LIKELY_PASSES, Effort, Protocol
from flatness.schema.figures import Flatness
from flatness.statistics import Mean


def worst_flatness(reference: Points, ball: WeightBall, preset: Effort | Protocol) -> Measured:
    """The highest R(w + ν) − R(w) over ν in `ball`, with one ν for the whole sample."""
    tries = (
        protocol.ascents(reference, ball, preset) if isinstance(preset, Protocol) else ascents(reference, ball, preset)
    )
    worst, unperturbed = reference.judged_worst(max(tries, key=Worst.loss)), reference.judged()
    by_example = rises(worst.losses, unperturbed.losses, ball)
    rise = Mean.of(by_example).estimate()
    shortfall = worst.shortfall and min(worst.shortfall, abs(rise.value))
    figure = Flatness(
        **dict(rise),
        radius=ball.radius,
        perturbed_loss=unperturbed.mean_loss + rise.value,
        shortfall=shortfall,
    )
    if worst.points is None or not reference.objective.keeps_points:
        return Measured(figure, {"worst_flatness": by_example})
    shift = dict(zip(ball.layers.names, map(exported, ball.layers.split(worst.shift)), strict=True))
    return Measured(
        figure, {"worst_flatness": by_example}, {"worst_points": exported(worst.points), "worst_shift": shift}
    )


def measure(subject: Subject) -> Measured:
    return worst_flatness(subject.reference, subject.ball(subject.settings.worst_radius), subject.preset)


def passes(subject: Subject) -> float:
    return LIKELY_PASSES[subject.settings.preset].worst_case
