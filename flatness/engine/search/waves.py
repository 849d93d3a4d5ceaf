"""The search over δ. It has one rule: a kind of run goes to the examples that promise most, for as long as it pays.

A wave is one such run on a part of the sample: the longer the run, the smaller the part. Longer runs follow only where
shorter ones paid. So a smooth model is done after a few passes, and on a rugged one few examples get many.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.passes import Passes
from flatness.engine.runner.plan import group_for
from flatness.engine.search.ascent import Reached, climb
from flatness.engine.search.glances import Glances, Rivals
from flatness.engine.search.objective import rows_of
from flatness.engine.search.points import Points, share_added
from flatness.presets import Effort, run_of

SHORT, RESTART, LONG, GROWTH = 6, 8, 20, 3  # steps of a run, and how much longer each further one is
RETRY = 0.05  # of its reach, by which each failed run sets a class back
UNSETTLED = 4  # times a notable gain, which the short run adds where one step is far from the top
PATIENCE = 3  # times smaller a gain is still worth a pass under a sparse threat, where gains come slowly
ERROR_WEIGHT = 3  # robust error is wanted to half a point, and the loss only to a few percent


class Waves:
    """Raises `points`. `purpose` sets its random numbers apart from those of other searches."""

    def __init__(self, points: Points, effort: Effort, purpose: object) -> None:
        self.points, self._objective, self._purpose = points, points.objective, purpose
        effort, self._is_sparse = effort.finer(points.objective.loss.dullness), points.objective.threat.is_sparse
        self._effort, self._tolerance, self._waves = effort, effort.tolerance / (PATIENCE if self._is_sparse else 1), 0
        self._tries = torch.zeros_like(points.margins)

    def converge(self) -> None:
        """The whole search, from the images."""
        points, effort, lessons = self.points, self._effort, self.points.lessons
        lessons.has_rivals = self._explore() >= effort.notable
        before, lessons.glanced = points.mean_loss, points.leads.clone()
        self._run(self._objective.rows[self._promise() > self._tolerance * before], SHORT)
        lessons.climbing, before = self._gain_since(before), points.mean_loss
        # The gains of further runs come in jumps, which one small wave may miss.
        if is_unsettled := lessons.has_rivals or lessons.climbing >= UNSETTLED * effort.notable:
            self._restart()
        self.deepen(insists=is_unsettled)
        lessons.is_rugged = self._gain_since(before) >= effort.notable
        if points.shortfall is None:  # even the longest runs paid, so see what is left to find
            self._sample(GROWTH * effort.longest if lessons.is_rugged else LONG)
        self._overturn(LONG if lessons.is_rugged else SHORT // 2)
        if effort.longest > LONG:
            self._overturn(GROWTH * effort.longest)

    def _explore(self) -> float:
        """Find each example's most dangerous class by single steps. Returns the share of the loss that this added."""
        points, objective, glances = self.points, self._objective, Glances(self.points)
        glances.take(objective.rows, objective.goal)
        first, rivals = glances.loss, Rivals(points, glances.favourites)
        is_evened = torch.zeros_like(points.fooled)

        def rate_of(rows: Tensor, goal: Callable[[Tensor], Goal]) -> float:
            before = glances.loss
            glances.take(rows, goal)
            return share_added(before, glances.loss) / _cost(points, rows, 1)

        def against_all_alike() -> float:
            """The step then goes to the classes whose scores are quickest to move, however far behind they are."""
            rows = self._most(self._promise() * ~is_evened, 4)
            is_evened[rows] = True
            return rate_of(rows, lambda rows: objective.goal(rows).evened(points.clean_logits[rows]))

        def against_one() -> float:
            promise = self._promise() ** 0.25
            rows, ranks = rivals.nearest(glances.leads, glances.margins, lambda near: self._most(near * promise, 4))
            return rate_of(rows, partial(points.against, ranks))

        for wave in (against_all_alike, against_one) if points.leads.shape[1] > 1 else ():
            self._while_it_pays(wave, wave(), 0.75)
        return share_added(first, glances.loss)

    def turn(self, reference: Points, foresight: float) -> None:
        """Under ν: send each example to the class that would lead if ν favoured classes `foresight` times as much."""
        points, objective = self.points, self._objective
        favour = points.leads - points.leads_at(objective.rows, objective.logits(reference.model, points.points))
        favourites = (reference.lessons.glanced + foresight * favour).argmax(1)
        rows = objective.rows[favourites != points.leads.argmax(1)]
        points.margins[rows] = -torch.inf
        Glances(points).take(rows, partial(points.against, favourites))

    def deepen(self, *, insists: bool) -> None:
        """Long runs. The first wave of each length goes to random examples, and tells whether that length pays."""
        steps = LONG
        while steps <= self._effort.longest:
            rate = self._sample(steps)
            if insists and steps == LONG:
                rate = max(rate, 2 * self._tolerance)
            if rate < self._tolerance:
                return
            self._tries /= 2
            self._while_it_pays(partial(self._raise_the_likeliest, steps), rate, 0.3)
            self.points.shortfall, steps = None, GROWTH * steps

    def _overturn(self, steps: int) -> None:
        """The highest loss need not be a misclassification, so aim at single classes where one is nearly ahead."""
        points, aims = self.points, torch.zeros_like(self.points.leads)

        def wave() -> float:
            reach, before = points.reach_to(points.margins)[:, None], points.fooled.float().mean()
            hope, ranks = (points.leads.maximum(points.clean_leads + 0.7 * reach) / reach - RETRY * aims).max(1)
            rows = self._most((hope.exp() * (hope > -1)).masked_fill(points.fooled, 0), 4 * steps)
            aims[rows, ranks[rows]] += 1
            self._run(rows, steps, ranks)
            return ERROR_WEIGHT * float(points.fooled.float().mean() - before) / _cost(points, rows, steps)

        self._while_it_pays(wave, 0.005, 0.8 if self._is_sparse else 0.5)

    def _while_it_pays(self, wave: Callable[[], float], rate: float, memory: float = 0.5) -> None:
        """`wave` returns what it added for each pass. Gains come in jumps, so the last few waves count together."""
        while rate >= self._tolerance:
            rate = memory * rate + (1 - memory) * wave()

    def _sample(self, steps: int) -> float:
        """A wave on examples that are drawn in proportion to their promise (Duffield, Lund and Thorup, 2007)."""
        points, promise = self.points, self._promise()
        generator = torch.Generator().manual_seed(self._objective.seed_for(self._purpose, "sample", self._waves))
        priorities = promise / (1 - torch.rand(len(promise), generator=generator)).to(promise.device)
        rows, before = self._most(priorities, steps), points.losses
        stands_for = (priorities.index_fill(0, rows, 0).max() / promise[rows]).clamp_min(1)
        rate = self._raise(rows, steps)
        points.shortfall = float((points.losses - before)[rows] @ (stands_for - 1)) / len(promise)
        return rate

    def _raise(self, rows: Tensor, steps: int) -> float:
        before = self.points.mean_loss
        self._run(rows, steps)
        self._tries[rows] += 1
        self.points.late_rise = self._gain_since(before)
        return self.points.late_rise / _cost(self.points, rows, steps)

    def _restart(self) -> None:
        """Runs from the images towards other classes, since some gather speed only after the first step."""
        points, objective = self.points, self._objective
        hoped, rivals = points.clean_leads.lerp(points.lessons.glanced, 2), Rivals(points, points.leads.argmax(1))

        def wave(steps: int, parts: float) -> float:
            promise, before = self._promise() ** 0.5, points.mean_loss
            rows, ranks = rivals.nearest(hoped, points.margins, lambda near: self._most(near**3 * promise, parts))

            def work(model: Passes, rows: Tensor) -> Reached:
                aim, purpose = points.against(ranks, rows), (self._purpose, "restart")
                return climb(objective, model, rows, objective.images(rows), run_of(steps), purpose, aim, steps // 2)

            points.attack(rows, work)
            return self._gain_since(before) / _cost(points, rows, steps)

        for _ in range(self._effort.rivals):
            wave(LONG, 1)
        # Few of these runs gain, and those much, so a small sample needs as many as a larger one to show it.
        self._while_it_pays(partial(wave, RESTART, min(RESTART, len(objective) / 16)), 2 * self._tolerance, 0.6)

    def _raise_the_likeliest(self, steps: int) -> float:
        return self._raise(self._most(self._promise(), 0.4 * steps), steps)

    def _run(self, rows: Tensor, steps: int, ranks: Tensor | None = None) -> None:
        """From each example's worst point: against all classes, or against its rival in `ranks`."""
        points, objective, run = self.points, self._objective, run_of(steps)
        self._waves += 1

        def work(model: Passes, rows: Tensor) -> Reached:
            aim = None if ranks is None else points.against(ranks, rows)
            # The few pixels that serve one class best are of no use for another.
            start = objective.images(rows) if aim and self._is_sparse else rows_of(points.points, rows)
            return climb(objective, model, rows, start, run, (self._purpose, self._waves), aim, steps)

        points.attack(rows, work)

    def _promise(self) -> Tensor:
        """Less for each run that an example has had."""
        return self.points.promise() / (1 + self._tries) ** 2

    def _most(self, promise: Tensor, parts: float) -> Tensor:
        """The rows of a wave: about one of so many `parts` of the sample, but enough to fill a small batch or two."""
        count = len(promise)
        size = max(2 ** round(math.log2(count / parts)), min(2 * group_for(count), count // 8), 1)
        rows = promise.argsort(descending=True, stable=True)[:size]
        return rows[promise[rows] > 0]

    def _gain_since(self, loss: float) -> float:
        return share_added(loss, self.points.mean_loss)


def _cost(points: Points, rows: Tensor, steps: int) -> float:
    """In gradient passes of the whole sample."""
    return max(len(rows), 1) * run_of(steps).passes / len(points.objective)
