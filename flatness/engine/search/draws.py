"""The robust loss under random ν, searched to several depths.

Each small group of examples gets draws of its own. Level 0 only scores the reference's points under a draw. Each
further level goes on from the one before with a longer run, on fewer of the draws. `levels.py` adds the levels up.
"""

from collections.abc import Iterator
from itertools import islice, pairwise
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
# The share of the searched draws that reaches each level: where a short run added little to the robust loss, and where
# it added much. A level's gain varies about as much as its mean, so the best counts fall with that and with its cost.
CLIMBING, SHARES = (0.04, 0.2), ((1 / 2, 1), (1 / 6, 1), (1 / 16, 1 / 5), (1 / 16, 1 / 16), (1 / 32, 1 / 32))


class Draw(NamedTuple):
    group: int
    rises: Array  # levels × the group's examples


class _Order(NamedTuple):
    group: int
    seed: tuple[object, ...]


class Sweeps:
    """How many draws reach each level is settled beforehand. Going by the draws' own gains would bias their mean."""

    def __init__(self, reference: Points, ball: WeightBall, effort: Effort) -> None:
        self._reference, self._objective, self._ball = reference, reference.objective, ball
        runner, count = self._objective.runner, len(self._objective)
        self._size = group_for(count)
        self._groups = groups = -(-count // self._size)
        draws = max(min(DRAWS, 3 * count // 4), 2 * groups)
        searched, fewest = max(groups, draws // 4), min(max(groups // 8, 2), 4)
        lessons = reference.lessons
        depth = sum(
            steps < (3 * effort.longest if lessons.is_rugged or lessons.has_rivals else RESTART) for steps in STEPS
        )
        shares = [np.interp(1 if lessons.is_rugged else lessons.climbing, CLIMBING, each) for each in SHARES[:depth]]
        self._reaching = [draws, *(max(int(share * searched), fewest) for share in shares)]
        self._lanes = min(runner.lanes(self._size), groups)
        self._own = runner.at(runner.weights.repeat(self._lanes, 1) if self._lanes > 1 else runner.weights, self._size)
        self._found: list[tuple[Tensor, Reached]] = []  # under the model's own weights

    def sweep(self, number: int) -> list[Draw]:
        groups = np.random.default_rng(self._objective.seed_for("groups", number)).permutation(self._groups)
        orders = [_Order(int(groups[n % self._groups]), ("average", number, n)) for n in range(self._reaching[0])]
        passes = [
            (orders[first : min(first + self._lanes, end)], depth)
            for depth, (end, start) in reversed(list(enumerate(pairwise([*self._reaching, 0]), 1)))
            for first in range(start, end, self._lanes)
        ]
        draws = [draw for part in self._objective.runner.map(lambda each: self._drawn(*each), passes) for draw in part]
        # Only now, since every draw starts from the same points.
        for rows, found in sorted(self._found, key=lambda each: (int(each[0]), float(each[1].margins))):
            self._reference.offer(rows, found)
        self._found.clear()
        return draws

    def _drawn(self, orders: list[_Order], depth: int) -> list[Draw]:
        table = np.stack(list(islice(self._levels(orders), depth)), 1)
        ends = (len(self._objective) - order.group * self._size for order in orders)
        return [Draw(order.group, own[:, :end]) for order, own, end in zip(orders, table, ends, strict=True)]

    def _levels(self, orders: list[_Order]) -> Iterator[Array]:
        """The rise at each level, as orders × examples. Every point is scored both with ν and without."""
        objective, runner, reference = self._objective, self._objective.runner, self._reference
        shifts = [self._ball.draw(objective.normals(*order.seed)) for order in orders]
        shifts += shifts[:1] * (self._lanes - len(orders))
        weights = (torch.stack(shifts) if self._lanes > 1 else shifts[0]).add_(runner.weights)
        model = runner.at(weights, self._size)
        places = [min(order.group * self._size + n, len(objective) - 1) for order in orders for n in range(self._size)]
        rows = torch.tensor(places, device=weights.device)
        points = rows_of(reference.points, rows)
        best = reached(objective, rows, points, model.logits(points))
        unperturbed = Reached(points, best.logits, reference.margins[rows], reference.fooled[rows])

        def rise() -> Array:
            sides = ((model, best), (self._own, unperturbed))
            under, without = (
                reference.judged_losses(passes, rows, found.points, found.margins, orders[0].seed)
                for passes, found in sides
            )
            return rises(under, without, self._ball).reshape(len(orders), -1)

        yield rise()
        for steps in STEPS:
            start, aim = best.points.clone(), None
            if steps == RESTART:
                start = objective.images(rows)
                aim = objective.goal(rows).evened(model.logits(start))
            # A single step must be able to cross the whole ball, as it starts from a corner that suited other weights.
            run = Run((2.0,)) if steps == 1 else run_of(steps)
            found = climb(objective, model, rows, start, run, ("level", steps), aim)
            back = reference.levelled(rows, reached(objective, rows, start, self._own.logits(start)))
            best, unperturbed = better_of(best, found), better_of(unperturbed, back)
            self._keep(rows, back)
            yield rise()

    def _keep(self, rows: Tensor, found: Reached) -> None:
        """For the reference, what beats it under the model's own weights."""
        reference = self._reference
        wins = (found.margins > reference.margins[rows]) | (found.fooled & ~reference.fooled[rows])
        self._found += [
            (rows[n : n + 1], Reached(*(part[n : n + 1].clone() for part in found)))
            for n in wins.nonzero().flatten().tolist()
        ]
