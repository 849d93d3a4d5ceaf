"""Worst-case flatness: how far the robust loss can rise when the weights move within a ball.

The worst ν is of one of two kinds. Where the loss is curved, it favours some classes, and each δ must be free to turn
towards those while ν takes shape: that ascent starts at the images. Where it is nearly linear, it is the gradient at
the reference's points: that ascent starts there, and goes on only if its first sweep promises as much.
"""

from typing import NamedTuple

from torch import Tensor

from flatness.engine.measures.rise import Scores, finite, pooled_rise
from flatness.engine.search.ball import WeightBall
from flatness.engine.search.joint import JointAscent
from flatness.engine.search.reference import Reference
from flatness.inputs.datasets.split import Array
from flatness.presets import WorstSchedule
from flatness.schema.figures import Flatness
from flatness.statistics import Mean

PROMISING = 0.75  # of the first ascent's rise. Curvature and further steps add to a first-order figure.


class WorstCase(NamedTuple):
    figure: Flatness
    rises: Array


def worst_case(reference: Reference, ball: WeightBall, radius: float, schedule: WorstSchedule) -> WorstCase:
    # Pooling scores these in the very batches that it scores under ν, so that they cancel to the last digit.
    unperturbed = reference.problem.losses(reference.model, reference.points) if schedule.pooled else None

    def rises_of(ascent: JointAscent) -> Tensor:
        problem, model = reference.problem, ascent.model
        found = problem.losses(model, ascent.points)
        if unperturbed is None:
            return found - reference.losses
        return pooled_rise(
            Scores(problem.losses(model, reference.points), found),
            Scores(unperturbed, problem.losses(reference.model, ascent.points)),
        )

    def from_images(restart: int) -> Tensor:
        ascent = JointAscent(reference.problem, ball, schedule, restart)
        ascent.climb(schedule.first)
        return rises_of(ascent)

    best = max(map(from_images, range(schedule.restarts)), key=_mean)
    if run := schedule.from_reference:
        ascent = JointAscent(reference.problem, ball, schedule, 0, reference.points.clone())
        if ascent.survey(run.sizes[0]) > PROMISING * _mean(best):
            ascent.climb(run)
            best = max(best, rises_of(ascent), key=_mean)
    rises = finite(best, radius)
    estimate = Mean.of(rises).estimate()
    perturbed_loss = float(reference.losses.double().mean()) + estimate.value
    return WorstCase(Flatness(**dict(estimate), radius=radius, perturbed_loss=perturbed_loss), rises)


def _mean(rises: Tensor) -> float:
    return float(rises.mean())
