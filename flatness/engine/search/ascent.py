"""Projected gradient ascent on the images."""

from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.runner import Passes
from flatness.engine.search.problem import Problem, margins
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
    fooled: Tensor  # by any point that was scored


def scored(model: Passes, points: Tensor, labels: Tensor) -> Reached:
    return _reached(points, model.logits(points), labels)


def chosen(wins: Tensor, winners: Tensor, others: Tensor) -> Tensor:
    return winners.where(wins.view(-1, *[1] * (winners.ndim - 1)), others)


def better_of(first: Reached, second: Reached, labels: Tensor) -> Reached:
    wins = margins(second.logits, labels) > margins(first.logits, labels)
    points, logits = chosen(wins, second.points, first.points), chosen(wins, second.logits, first.logits)
    return Reached(points, logits, first.fooled | second.fooled)


def climb(problem: Problem, model: Passes, rows: Tensor, start: Tensor, run: Run, goal: Goal | None = None) -> Reached:
    """One run on one batch. It moves `start` in place."""
    labels, goal = problem.labels[rows], goal or problem.goal(rows)
    ascent = Ascent(problem.threat, problem.images(rows), start, torch.zeros_like(start), run.momentum)
    best = None
    for size in run.sizes if problem.threat.epsilon else ():
        logits, gradient = model.gradients(start, goal)
        if run.every_iterate:
            here = _reached(start.clone(), logits, labels)
            best = better_of(best, here, labels) if best else here
        ascent.step(gradient, size)
    last = scored(model, start, labels)
    return better_of(best, last, labels) if best else last


def _reached(points: Tensor, logits: Tensor, labels: Tensor) -> Reached:
    return Reached(points, logits, logits.argmax(1) != labels)
