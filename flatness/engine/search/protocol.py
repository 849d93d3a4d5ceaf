"""The searches of the published protocol. Nothing adapts, and no point passes from one term to the other."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Reached, climb
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.draws import Draw
from flatness.engine.search.joint import JointAscent, Worst
from flatness.engine.search.objective import Objective, rows_of
from flatness.engine.search.points import Points, finite, share_added
from flatness.presets import Protocol


def restart(points: Points, protocol: Protocol) -> None:
    for number in range(protocol.restarts):
        before = points.mean_loss
        points.attack(points.objective.rows, partial(_run, points.objective, protocol, ("start", number)))
        points.late_rise = share_added(before, points.mean_loss)


def shared_draws(reference: Points, ball: WeightBall, protocol: Protocol, sweep: int) -> list[Draw]:
    """One ν for all examples."""
    objective = reference.objective
    model = objective.runner.at(objective.runner.weights + ball.draw(objective.normals("average", sweep)))

    def rise(rows: Tensor) -> Tensor:
        found = _run(objective, protocol, ("average", sweep), model, rows)
        own = reference.model, rows, rows_of(reference.points, rows), reference.margins[rows]
        under = reference.judged_losses(model, rows, found.points, found.margins, sweep)
        return under - reference.judged_losses(*own, sweep)

    return [Draw(0, finite(torch.cat(list(objective.batches(rise))), ball.radius)[None])]


def ascents(reference: Points, ball: WeightBall, protocol: Protocol) -> Iterator[Worst]:
    objective, step = reference.objective, replace(ball, radius=protocol.weight_step)

    def move(shift: Tensor, gradient: Tensor) -> Tensor:
        return ball.project(shift + step.edge(gradient))

    for number in range(protocol.restarts):
        points = torch.empty_like(reference.points)
        for rows in objective.rows.split(objective.runner.plan.batch):
            points[rows] = objective.random_start(rows, "joint", number)
        shift = ball.draw_inside(objective.normals("joint", number), objective.seed_for("inside", number))
        ascent = JointAscent(objective, points, shift, move, protocol.minibatch)
        for size in protocol.run.sizes:
            ascent.sweep(size)
        losses = objective.losses(objective.runner.at(ascent.weights), points)
        yield Worst(ascent.shift, losses, None, points if reference.needs_worst_points else None)


def _run(objective: Objective, protocol: Protocol, purpose: object, model: Passes, rows: Tensor) -> Reached:
    return climb(objective, model, rows, objective.random_start(rows, purpose), protocol.run)
