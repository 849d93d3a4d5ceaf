"""Worst-case flatness: how far the robust loss can rise when the weights move within a ball."""

import numpy as np

from flatness.engine.measures.subject import Measured, Subject
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.joint import rises_under_ascents
from flatness.engine.search.reference import Reference
from flatness.presets import WorstSchedule
from flatness.schema.figures import Flatness
from flatness.statistics import Mean


def worst_flatness(reference: Reference, ball: WeightBall, schedule: WorstSchedule) -> Measured:
    """The highest R(w + ν) − R(w) over ν in `ball`, with one ν for the whole sample."""
    rises = max(rises_under_ascents(reference, ball, schedule), key=np.mean)
    rise = Mean.of(rises).estimate()
    figure = Flatness(**dict(rise), radius=ball.radius, perturbed_loss=reference.mean_loss + rise.value)
    return Measured(figure, {"worst_flatness": rises})


def measure(subject: Subject) -> Measured:
    return worst_flatness(subject.reference, subject.ball(subject.settings.worst_radius), subject.schedule.worst)


def passes(subject: Subject) -> float:
    return subject.schedule.worst.passes
