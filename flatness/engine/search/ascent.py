"""Projected gradient ascent on the images."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.passes import Passes
from flatness.engine.search.objective import Objective
from flatness.engine.search.threats import PIXELS, TINY, Threat
from flatness.presets import Run

NOISY_SHARE = 0.7  # of a run
RANDOM_MOMENTUM = 0.8  # for a random model, so that a step goes by the draws of several
STEPS_PER_NOISE = 2  # new weights take a fifth of a pass to prepare


class Ascent:
    """Moves `points` in place."""

    def __init__(self, threat: Threat, images: Tensor, points: Tensor, momentum: float = 0) -> None:
        self._threat, self._images, self._project = threat, images, threat.projection(images)
        self._points, self._momentum = points, momentum
        self._velocity: Tensor | None = None

    def step(self, gradient: Tensor, size: float, slack: float = 0) -> None:
        """With `slack`, the points may lie outside the ball by that share of ε."""
        gradient = gradient.nan_to_num(0, 0, 0)
        if self._momentum:
            gradient /= gradient.abs().mean(PIXELS, keepdim=True).clamp_min_(TINY)
            self._velocity = gradient if self._velocity is None else gradient.add_(self._velocity, alpha=self._momentum)
        threat = self._threat
        project = (
            replace(threat, epsilon=(1 + slack) * threat.epsilon).projection(self._images) if slack else self._project
        )
        project(self._points.add_(threat.steepest(gradient, self._points), alpha=size * threat.epsilon))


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
    objective: Objective,
    model: Passes,
    rows: Tensor,
    start: Tensor,
    run: Run,
    purpose: object = None,
    aim: Goal | None = None,
    aimed_steps: int = 1,
) -> Reached:
    """One run on one batch, which moves `start` in place. Its first steps may `aim` at some classes only."""
    steps, goal, threat = len(run.sizes), objective.goal(rows), objective.threat
    momentum = RANDOM_MOMENTUM if objective.runner.is_random and run.momentum else run.momentum
    ascent, best = Ascent(threat, objective.images(rows), start, momentum * (steps > 1)), None
    for step, size in enumerate(run.sizes if threat.epsilon else ()):
        share, share_after = (max(1 - each / (NOISY_SHARE * steps), 0) for each in (step, step + 1))
        noise, seen = run.noise * share, start
        if run.blurs and threat.blur and share:
            seen = threat.blurred(start, share, objective.seed_for(purpose, "blur", step))
        if noise <= 0 or step % STEPS_PER_NOISE == 0:
            guide = model  # which frees the last noisy weights
        if noise > 0 and step % STEPS_PER_NOISE == 0:
            guide = model.at(objective.noise.added_to(model.weights, noise, objective.seed_for(purpose, step)))
        logits, gradient = guide.gradients(seen, aim if aim and step < aimed_steps else goal)
        if step < run.scored_starts:
            if objective.runner.plan.search_type != torch.float32:
                logits = model.logits(start)
            here = reached(objective, rows, start.clone(), logits)
            best = better_of(best, here) if best else here
        ascent.step(gradient, size if steps > 1 else threat.leap * size, threat.slack * share_after if run.blurs else 0)
    last = reached(objective, rows, start, model.logits(start))
    return better_of(best, last) if best else last
