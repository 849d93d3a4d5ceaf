"""The search for the worst ν: joint ascent and the search over δ, in turns.

Joint ascent alone keeps each example near the class and the small maximum that it started from. The search over δ frees
them, and ν then follows. What did not pay under the model's own weights is not tried under ν.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.search.balls import WeightBall
from flatness.engine.search.joint import JointAscent
from flatness.engine.search.points import Points, share_added
from flatness.engine.search.waves import LONG, Waves
from flatness.presets import Effort

FEWEST_SWEEPS, MOST_SWEEPS = 4, 9  # of one joint ascent. With longer runs there are as many times more.
CLASS_ROUNDS = 2  # in a turn: ν favours some classes, examples turn to those, and ν favours them more
MOST_TURNS, MOST_TARGETS = 6, 10
WORTH_A_TURN = 330  # tolerances, as a share of the flatness, that the last turn must have added


class Worst(NamedTuple):
    shift: Tensor
    losses: Tensor  # of each example under it
    shortfall: float | None


def ascents(reference: Points, ball: WeightBall, effort: Effort) -> Iterator[Worst]:
    """Where each turn ends. The worst ν favours some classes, and an ascent keeps those that it starts with."""
    targets = _targets(reference)
    if effort.ascents > 1:
        targets.sort(key=lambda target: -_anneal(_ascent(reference, ball), 2 * FEWEST_SWEEPS, target))
    highest = 0.0
    for number, target in enumerate(targets[: max(effort.ascents, 3)]):
        # The classes matter most where ν outweighs all else in the loss.
        if number < effort.ascents or highest > 2 * reference.mean_loss:
            for worst in _turns(reference, ball, effort, target):
                highest = max(highest, float(worst.losses.mean()))
                yield worst


def ascended(reference: Points, ball: WeightBall, number: int) -> Tensor:
    """The ν of one joint ascent. Each `number` starts towards another class."""
    ascent, targets = _ascent(reference, ball), _targets(reference)
    _anneal(ascent, 2 * FEWEST_SWEEPS, targets[number % len(targets)])
    return ascent.shift


def _turns(reference: Points, ball: WeightBall, effort: Effort, target: int | None) -> Iterator[Worst]:
    ascent, before = _ascent(reference, ball), None
    # The more that a short run gave the reference, the more slowly the steps of the joint ascent must shrink.
    sweeps = min(max(round(130 * reference.climbing), FEWEST_SWEEPS), MOST_SWEEPS) * effort.longest // LONG
    explores = target is not None or reference.is_rugged

    def search(*purpose: object) -> Waves:
        points = reference.under(ascent.weights, ascent.points)
        # Flatness is wanted to a tenth, and the loss to a few percent. The sharper the minimum, the less that asks.
        ease = max(8 * share_added(reference.mean_loss, points.mean_loss), 1)
        return Waves(points, replace(effort, tolerance=ease * effort.tolerance), ("worst", *purpose))

    for turn in range(MOST_TURNS):
        for number in range(CLASS_ROUNDS if explores else 0):
            _anneal(ascent, FEWEST_SWEEPS, None if turn or number else target)
            search(turn, number).explore()
        seen, waves = _anneal(ascent, sweeps), search(turn)
        points, joint = waves.points, waves.points.mean_loss
        if turn or explores:
            waves.deepen()
        # Both terms get both sets of points, so that neither is searched harder than the other.
        losses = points.losses.maximum(reference.objective.losses(points.model, reference.points))
        reference.score(points.points)
        # What more search would add to both terms is no flatness.
        left = max(joint - seen, 0) + (points.shortfall or 0) - (reference.shortfall or 0)
        yield Worst(ascent.shift, losses, max(left, 0))
        gain, before = points.mean_loss - (before or seen), points.mean_loss
        if not gain > WORTH_A_TURN * effort.tolerance * max(before - reference.mean_loss, before / 100):
            return


def _ascent(reference: Points, ball: WeightBall) -> JointAscent:
    count = len(reference.objective)
    parts = 8 if count >= 512 else 4
    latest: deque[Tensor] = deque(maxlen=parts)

    def to_the_edge(_: Tensor, gradient: Tensor) -> Tensor:
        """The loss is nearly linear across so small a ball. The sum holds each part of the sample once."""
        latest.append(gradient)
        return ball.edge(reduce(Tensor.add, latest))

    start = reference.points.clone(), torch.zeros_like(ball.weights)
    return JointAscent(reference.objective, *start, to_the_edge, -(-count // parts))


def _anneal(ascent: JointAscent, sweeps: int, target: int | None = None) -> float:
    """Returns the loss that the last sweep saw. In a long ascent, ν keeps up by moving in every other sweep."""
    for number, size in enumerate(np.linspace(1.8, 1 / sweeps, sweeps)):
        moves_weights = sweeps <= 2 * FEWEST_SWEEPS or (sweeps - number) % 2 == 1
        seen = ascent.sweep(size, None if number else target, moves_weights=moves_weights)
    return seen


def _targets(reference: Points) -> list[int | None]:
    """None, for all classes at once, and then the classes that most often come near to leading."""
    votes = reference.rivals.flatten().cpu().bincount(reference.leads.sigmoid().nan_to_num().flatten().cpu())
    return [None, *votes.topk(min(MOST_TARGETS, len(votes))).indices.tolist()]
