"""The robust loss under random ν, searched to several depths.

Each small group of examples gets draws of its own. Level 0 only scores the reference's points under a draw. Each
further level goes on from the one before with a longer run, on fewer of the draws. `levels.py` adds the levels up.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.runner.plan import group_for
from flatness.engine.search.ascent import Reached, better_of, climb, reached
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.objective import rows_of
from flatness.engine.search.points import Points, rises
from flatness.inputs.datasets.split import Array
from flatness.presets import Effort, Run, run_of

DRAWS = 192  # in a sweep. Small samples get fewer, and large ones two for each group.
STEPS = (1, 4, 16, 48, 144)  # of the levels after the first
RESTART = 48  # this one starts from the images, against all classes alike
LEAST_GAIN = 5  # in tolerances, that a level after the third must promise


class Draw(NamedTuple):
    group: int
    rises: Array  # levels × the group's examples


def next_gain(gains: Sequence[float] | Array) -> float:
    """What another level would add, if gains go on shrinking as the last one did."""
    return float(gains[-1] * min(gains[-1] / gains[-2], 0.5)) if min(gains[-2:]) > 0 else 0.0


class _Order(NamedTuple):
    group: int
    seed: tuple[object, ...]


class Sweeps:
    """The first few draws go as deep as it pays. What each level adds to them says how many others should reach it."""

    def __init__(self, reference: Points, ball: WeightBall, effort: Effort) -> None:
        self._reference, self._objective, self._ball, self._effort = reference, reference.objective, ball, effort
        count = len(self._objective)
        self.size = group_for(count)
        self._groups = -(-count // self.size)
        self._draws = max(min(DRAWS, 3 * count // 4), 2 * self._groups)
        self._pilots = min(max(self._groups // 8, 2), 4)
        self._lanes = min(self._objective.runner.lanes(self.size), self._groups)
        weights = self._objective.runner.weights
        self._own = self._objective.runner.at(weights.repeat(self._lanes, 1) if self._lanes > 1 else weights, self.size)
        self._reaching: list[int] = []  # how many draws reach each level
        self._found: list[tuple[Tensor, Reached]] = []  # under the model's own weights

    def sweep(self, number: int) -> list[Draw]:
        objective = self._objective
        groups = np.random.default_rng(objective.seed_for("groups", number)).permutation(self._groups)
        orders = [_Order(int(groups[n % self._groups]), ("average", number, n)) for n in range(self._draws)]
        draws = [] if self._reaching else self._piloted(orders[: self._pilots])
        depths = [sum(n < count for count in self._reaching) for n in range(len(orders))]
        rest = groupby(list(zip(orders, depths, strict=True))[len(draws) :], key=lambda pair: pair[1])
        passes = [(lanes, depth) for depth, alike in rest for lanes in self._in_lanes([order for order, _ in alike])]
        for part in objective.runner.map(lambda job: self._drawn(job[0], islice(self._levels(job[0]), job[1])), passes):
            draws += part
        # Only now, since every draw starts from the same points.
        for rows, found in sorted(self._found, key=lambda each: (int(each[0][0]), float(each[1].margins.sum()))):
            self._reference.offer(rows, found)
        self._found.clear()
        return draws

    def _piloted(self, orders: list[_Order]) -> list[Draw]:
        passes = self._in_lanes(orders)
        searches, levels, means = [self._levels(lanes) for lanes in passes], [], [0.0]
        for level in range(1 + sum(steps < 3 * self._effort.longest for steps in STEPS)):
            levels.append(list(self._objective.runner.map(next, searches)))
            means.append(float(np.concatenate(levels[-1]).mean()))
            if level > 2 and not next_gain(np.diff(means)) > LEAST_GAIN * self._effort.tolerance * abs(means[-1]):
                break
        # Neyman's allocation, with a level's gain for its spread: a few draws show the one far better than the other.
        shares = np.nan_to_num(np.abs(np.diff(means)) / max(np.abs(np.diff(means)).sum(), 1e-30))
        self._reaching = [self._draws]
        for share, steps in zip(shares[1:], STEPS, strict=False):
            wanted = math.ceil(2 * self._draws * share / (steps + 1) ** 0.5)
            self._reaching.append(
                min(max(wanted, self._pilots), max(self._groups, self._draws // 4), self._reaching[-1])
            )
        return [
            draw
            for lanes, own in zip(passes, zip(*levels, strict=True), strict=True)
            for draw in self._drawn(lanes, own)
        ]

    def _in_lanes(self, orders: list[_Order]) -> list[list[_Order]]:
        return [orders[first : first + self._lanes] for first in range(0, len(orders), self._lanes)]

    def _drawn(self, orders: list[_Order], levels: Iterable[Array]) -> list[Draw]:
        table = np.stack(list(levels), 1)
        ends = (len(self._objective) - order.group * self.size for order in orders)
        return [Draw(order.group, own[:, :end]) for order, own, end in zip(orders, table, ends, strict=True)]

    def _levels(self, orders: list[_Order]) -> Iterator[Array]:
        """The rise at each level, as orders × examples. Every point is scored both with ν and without."""
        objective, runner, reference = self._objective, self._objective.runner, self._reference
        shifts = [self._ball.draw(objective.normals(*order.seed)) for order in orders]
        shifts += shifts[:1] * (self._lanes - len(orders))
        weights = (torch.stack(shifts) if self._lanes > 1 else shifts[0]).add_(runner.weights)
        model = runner.at(weights, self.size)
        places = [min(order.group * self.size + n, len(objective) - 1) for order in orders for n in range(self.size)]
        rows = torch.tensor(places, device=weights.device)
        points = rows_of(reference.points, rows)
        best = reached(objective, rows, points, model.logits(points))
        unperturbed = reference.margins[rows]
        loss = objective.loss.of_margins
        yield rises(loss(best.margins), loss(unperturbed), self._ball).reshape(len(orders), -1)
        for steps in STEPS:
            start, aim = best.points.clone(), None
            if steps == RESTART:
                start = objective.images(rows)
                aim = objective.goal(rows).evened(model.logits(start))
            # A single step must be able to cross the whole ball, as it starts from a corner that suited other weights.
            run = Run((2.0,)) if steps == 1 else run_of(steps)
            found = climb(objective, model, rows, start, run, ("level", steps), aim)
            best, back = better_of(best, found), reached(objective, rows, start, self._own.logits(start))
            unperturbed = unperturbed.fmax(back.margins)
            self._keep(rows, back)
            yield rises(loss(best.margins), loss(unperturbed), self._ball).reshape(len(orders), -1)

    def _keep(self, rows: Tensor, found: Reached) -> None:
        """For the reference, what beats it under the model's own weights."""
        reference = self._reference
        wins = (found.margins > reference.margins[rows]) | (found.fooled & ~reference.fooled[rows])
        self._found += [
            (rows[n : n + 1], Reached(*(part[n : n + 1].clone() for part in found)))
            for n in wins.nonzero().flatten().tolist()
        ]
