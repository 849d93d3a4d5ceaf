"""The search for the worst ν: joint ascent and the search over δ, in turns.

Joint ascent alone keeps each example near the class and the small maximum that it started from. The search over δ frees
them, and ν then follows. An ascent starts under weight noise: a unit that is off for every image has no gradient,
though a small ν can turn it on.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from heapq import nlargest
from itertools import chain, cycle, islice, zip_longest
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from flatness.engine.search.ascent import chosen
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.joint import JointAscent, Worst
from flatness.engine.search.objective import Objective
from flatness.engine.search.points import Points, share_added
from flatness.engine.search.waves import LONG, Waves
from flatness.presets import NOISE, Effort

FEWEST_SWEEPS, MOST_SWEEPS = 4, 9  # of one joint ascent. With longer runs there are as many times more.
FORESIGHTS = (16, 6)  # of a turn's rounds: ν favours some classes, examples turn to those, and ν favours them more
MOST_TURNS, MOST_TARGETS = 6, 10
AIMED_SWEEPS = 2  # of an ascent that starts towards a class
WORTH_A_TURN = 330  # tolerances, as a share of the flatness, that the last turn must have added
SCOUTED, MOST_SCOUTS = 32, 14  # examples, and ascents on them
EXPLOSION = 32  # times the loss, which is a sign of units that ν turns on
FIRST_NOISES, EXPLOSION_NOISES = (NOISE / 2,), (2 * NOISE, NOISE, NOISE / 2)  # on the weights, sweep by sweep
LEAST_LOSS = 1e-3  # a loss that doubles below this is still none


class _ToTheEdge:
    """The loss is mostly linear across so small a ball. Where it is not, ν settles as the steps of δ shrink.

    As a method of the ascent it would make a cycle, which keeps several copies of the weights until a collection.
    """

    def __init__(self, ball: WeightBall, parts: int) -> None:
        self._ball, self._parts, self.pace = ball, parts, 1.0
        self._latest: deque[Tensor] = deque()

    def __call__(self, shift: Tensor, gradient: Tensor) -> Tensor:
        self._latest.append(gradient)
        if 2 * len(self._latest) < self._parts:  # else the first few examples would choose the classes that ν favours
            return shift
        edge = reduce(Tensor.add_, islice(self._latest, 2, None), self._latest[0] + self._latest[1])  # each part, once
        if len(self._latest) == self._parts:
            self._latest.popleft()  # the next gradient takes its place
        edge = self._ball.edge(edge)
        return edge if self.pace >= 1 else self._ball.edge(edge.lerp_(shift, 1 - self.pace))


class _Ascent(JointAscent):
    """From copies of `points`. Its first sweeps take their gradients under `noises`, which `purpose` draws."""

    def __init__(
        self,
        objective: Objective,
        points: Tensor,
        ball: WeightBall,
        purpose: object,
        noises: Sequence[float] = FIRST_NOISES,
    ) -> None:
        parts = 8 if len(objective) >= 512 else 4
        self._purpose, self._noises, self._to_the_edge = purpose, noises, _ToTheEdge(ball, parts)
        start = points[: len(objective)].clone(), torch.zeros_like(ball.weights)
        super().__init__(objective, *start, self._to_the_edge, -(-len(objective) // parts))

    def anneal(self, sweeps: int, target: int | None = None) -> float:
        """Returns the loss that the last sweep saw, in which ν rests. In a long ascent it rests in every other."""
        for number, (size, noise) in enumerate(zip_longest(np.linspace(1.8, 1 / sweeps, sweeps), self._noises)):
            left = sweeps - 1 - number
            moves_weights = bool(noise) or (left > 0 if sweeps <= 2 * FEWEST_SWEEPS else left % 2 == 1)
            self._to_the_edge.pace = size
            noisy = partial(self._noisy, noise) if noise else None
            seen = self.sweep(size, target if number < AIMED_SWEEPS else None, moves_weights=moves_weights, noise=noisy)
        self._noises = ()
        return seen

    def _noisy(self, radius: float, weights: Tensor, row: int) -> Tensor:
        return self._objective.noise.added_to(
            weights, radius, self._objective.seed_for(self._purpose, radius, row), wakes=True
        )


def ascents(reference: Points, ball: WeightBall, effort: Effort) -> Iterator[Worst]:
    """Where each turn ends. The worst ν favours some classes, and an ascent keeps those that it starts with."""
    new, targets = partial(_Ascent, reference.objective, reference.points, ball), _targets(reference)
    if effort.ascents > 1:
        targets.sort(key=lambda target: -new(("worst", target)).anneal(2 * FEWEST_SWEEPS, target))
    turns = (_turns(reference, new(("worst", target)), effort, target) for target in targets[: effort.ascents])
    worst = max(chain(*turns), key=Worst.loss)
    yield worst
    if worst.loss() > 2 * max(reference.mean_loss, LEAST_LOSS):
        ascent = new("scouted", ())
        ascent.shift = _scouted(reference, ball, worst)
        yield from _turns(reference, ascent, replace(effort, longest=max(effort.longest, 2 * LONG)), None)


def ascended(reference: Points, ball: WeightBall, effort: Effort, number: int) -> Tensor:
    """The first is the worst ν. Each further one is that of a single ascent, which starts towards another class."""
    if not number:
        return max(ascents(reference, ball, effort), key=Worst.loss).shift
    ascent, targets = _Ascent(reference.objective, reference.points, ball, ("direction", number)), _targets(reference)
    ascent.anneal(2 * FEWEST_SWEEPS, targets[number % len(targets)])
    return ascent.shift


def _turns(reference: Points, ascent: _Ascent, effort: Effort, target: int | None) -> Iterator[Worst]:
    lessons, before = reference.lessons, None
    # The more that a short run gave the reference, the more slowly the steps of the joint ascent must shrink.
    sweeps = min(max(round(1 + 130 * lessons.climbing), FEWEST_SWEEPS), MOST_SWEEPS) * effort.longest // LONG

    def search(*purpose: object) -> Waves:
        points = reference.under(ascent.weights, ascent.points)
        # Flatness is wanted to a tenth, and the loss to a few percent. The sharper the minimum, the less that asks.
        ease = max(8 * share_added(reference.mean_loss, points.mean_loss), 1)
        return Waves(points, replace(effort, tolerance=ease * effort.tolerance), ("worst", *purpose))

    for turn in range(MOST_TURNS):
        for number, foresight in enumerate(FORESIGHTS if lessons.has_rivals or lessons.is_rugged else ()):
            ascent.anneal(FEWEST_SWEEPS, None if turn or number else target)
            search(turn, number).turn(reference, foresight / (1 + turn))
        seen, waves = ascent.anneal(sweeps), search(turn)
        points, joint = waves.points, waves.points.mean_loss
        if (turn or lessons.is_rugged) and not reference.has_luck:  # which would always pay
            waves.deepen(insists=lessons.is_rugged)
        # Both terms get both sets of points, so that neither is searched harder than the other.
        theirs = reference.objective.losses(points.model, reference.points)
        kept = chosen(theirs > points.losses, reference.points, points.points) if reference.needs_worst_points else None
        reference.score(points.points)
        # What more search would add to both terms is no flatness.
        left = max(joint - seen, 0) + (points.shortfall or 0) - (reference.shortfall or 0)
        yield Worst(ascent.shift, points.losses.maximum(theirs), max(left, 0), kept)
        gain, before = points.mean_loss - (before or seen), points.mean_loss
        if not gain > WORTH_A_TURN * effort.tolerance * max(before - reference.mean_loss, before / 100):
            return
        del waves, points  # they hold the weights under the last ν


def _scouted(reference: Points, ball: WeightBall, worst: Worst) -> Tensor:
    """The ν of the `worst` so far, or a better one that short ascents on a few examples find.

    Where ν outweighs all else in the loss, it has maxima that differ many times over, and much the same for all images.
    """
    objective, unperturbed = reference.objective, max(reference.mean_loss, LEAST_LOSS)
    best: list[tuple[float, Tensor]] = []
    for number, target in enumerate(cycle(targets := _targets(reference)[1:])):
        explodes = max([worst.loss(), *(loss for loss, _ in best)]) > EXPLOSION * unperturbed
        if number >= (MOST_SCOUTS if explodes else len(targets)):
            break
        noises = EXPLOSION_NOISES if explodes and number % 3 else FIRST_NOISES
        scout = _Ascent(objective.first(SCOUTED), reference.points, ball, ("scout", number), noises)
        best = nlargest(2, [*best, (scout.anneal(FEWEST_SWEEPS + explodes, target), scout.shift)], itemgetter(0))
        del scout

    def loss_under(shift: Tensor) -> float:
        return float(objective.losses(objective.runner.at(ball.weights + shift), reference.points).mean())

    return max([worst.shift, *(shift for _, shift in best)], key=loss_under)


def _targets(reference: Points) -> list[int | None]:
    """None, for all classes at once, and then the classes that most often come near to leading."""
    votes = reference.rivals.flatten().cpu().bincount(reference.leads.sigmoid().nan_to_num().flatten().cpu())
    return [None, *votes.topk(min(MOST_TARGETS, len(votes))).indices.tolist()]
