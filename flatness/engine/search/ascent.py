"""Projected gradient ascent on the images."""

from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.runner import Passes
from flatness.engine.search.objective import Objective
from flatness.engine.search.threats import PIXELS, TINY, Threat
from flatness.presets import Run


class Ascent:
    """Moves `points` and their `velocity` in place."""

    def __init__(self, threat: Threat, images: Tensor, points: Tensor, velocity: Tensor, momentum: float) -> None:
        self._threat, self._project = threat, threat.projection(images)
        self._points, self._velocity, self._momentum = points, velocity, momentum

    def step(self, gradient: Tensor, size: float) -> None:
        gradient = gradient.nan_to_num(0, 0, 0)
        if self._momentum:
            scale = gradient.abs().mean(PIXELS, keepdim=True).clamp_min_(TINY)
            gradient = self._velocity.mul_(self._momentum).addcdiv_(gradient, scale)
        self._project(self._points.add_(self._threat.steepest(gradient), alpha=size * self._threat.epsilon))


class Reached(NamedTuple):
    """Where a search ended for some examples, scored in float32."""

    points: Tensor
    logits: Tensor
    margins: Tensor
    fooled: Tensor  # by any point that was scored


def reached(objective: Objective, rows: Tensor, points: Tensor, logits: Tensor) -> Reached:
    return Reached(points, logits, objective.margins(logits, rows), logits.argmax(1) != objective.labels[rows])


def chosen(wins: Tensor, winners: Tensor, others: Tensor) -> Tensor:
    return winners.where(wins.view(-1, *[1] * (winners.ndim - 1)), others)


def better_of(first: Reached, second: Reached) -> Reached:
    wins = second.margins > first.margins
    points, logits, margins = (chosen(wins, new, old) for new, old in zip(second[:3], first[:3], strict=True))
    return Reached(points, logits, margins, first.fooled | second.fooled)


def climb(
    objective: Objective, model: Passes, rows: Tensor, start: Tensor, run: Run, goal: Goal | None = None
) -> Reached:
    """One run on one batch. It moves `start` in place."""
    goal = goal or objective.goal(rows)
    ascent = Ascent(objective.threat, objective.images(rows), start, torch.zeros_like(start), run.momentum)
    best = None
    for size in run.sizes if objective.threat.epsilon else ():
        logits, gradient = model.gradients(start, goal)
        if run.every_iterate:
            here = reached(objective, rows, start.clone(), logits)
            best = better_of(best, here) if best else here
        ascent.step(gradient, size)
    last = reached(objective, rows, start, model.logits(start))
    return better_of(best, last) if best else last
