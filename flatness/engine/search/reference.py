"""The search for the robust loss under the model's own weights, which spends its passes where they gain."""

import math

import torch
from torch import Tensor

from flatness.engine.search.ascent import Reached, chosen, climb
from flatness.engine.search.objective import Objective, leads, rows_of
from flatness.engine.search.patches import push_patches
from flatness.presets import ReferenceSchedule, Run, Waves

FEWEST_IN_A_WAVE = 4
RIVALS = 9  # the likeliest wrong classes, which the search aims at one by one


class Reference:
    """Each example's worst point so far. It starts at the images themselves."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.model = objective, objective.runner.at(objective.runner.weights)
        self.clean_logits = objective.logits(self.model)
        self.clean_margins = objective.margins(self.clean_logits)
        self.clean_losses = objective.loss.of_margins(self.clean_margins)
        self.clean_fooled = self.clean_logits.argmax(1) != objective.labels
        self.points, self.margins = objective.images(objective.rows), self.clean_margins.clone()
        self.fooled, self.predictions = self.clean_fooled.clone(), self.clean_logits.argmax(1)
        self.late_rise = 0.0
        ranked = leads(self.clean_logits, objective.labels).topk(min(RIVALS, objective.runner.classes - 1))
        self._clean_leads, self._rivals = ranked
        self._best_leads = self._clean_leads.clone()

    @property
    def losses(self) -> Tensor:
        return self.objective.loss.of_margins(self.margins)

    @property
    def mean_loss(self) -> float:
        return float(self.losses.double().mean())

    def search(self, schedule: ReferenceSchedule) -> None:
        for number, run in enumerate(schedule.starts):
            self._attack(self.objective.rows, run, ("start", number))
        if schedule.targeted:
            self._try_other_classes(schedule.targeted)
        if schedule.polish:
            self._polish(schedule.refine, schedule.polish)
        late_rise = self.late_rise
        for number, run in enumerate(schedule.breaking):
            self._break(run, schedule.breaking_share, number)
        if schedule.queries:
            self.push_patches(self.objective.rows[~self.fooled], schedule.queries)
        self.late_rise = late_rise

    def push_patches(self, rows: Tensor, queries: int) -> None:
        def work(rows: Tensor) -> None:
            self.offer(rows, push_patches(self.objective, self.model, rows, rows_of(self.points, rows), queries))

        list(self.objective.batches(work, rows))

    def offer(self, rows: Tensor, reached: Reached) -> None:
        """Keep what is worse than anything so far. Threads may offer different rows at once."""
        labels, found = self.objective.labels[rows], reached.margins
        wins = (found > self.margins[rows]) & found.isfinite()
        kept = chosen(wins, reached.points, rows_of(self.points, rows))
        self.points.permute(0, 2, 3, 1).index_copy_(0, rows, kept.permute(0, 2, 3, 1))
        self.margins[rows] = found.where(wins, self.margins[rows])
        self.predictions[rows] = reached.logits.argmax(1).where(wins, self.predictions[rows])
        self.fooled[rows] |= reached.fooled & ~found.isnan()
        self._best_leads[rows] = self._best_leads[rows].fmax(
            leads(reached.logits, labels).gather(1, self._rivals[rows])
        )

    def _attack(
        self, rows: Tensor, run: Run, purpose: object, *, ranks: Tensor | None = None, resume: bool = False
    ) -> Tensor:
        """One run on `rows`, against each example's rival in `ranks` or against all. Returns what each loss gained."""
        objective, before = self.objective, self.losses

        def work(rows: Tensor) -> None:
            if resume:
                start = rows_of(self.points, rows)
            else:
                start = objective.random_start(rows, purpose) if run.random_start else objective.images(rows)
            goal = objective.goal(rows, None if ranks is None else self._rivals[rows, ranks[rows]])
            self.offer(rows, climb(objective, self.model, rows, start, run, goal))

        list(objective.batches(work, rows))
        gains = self.losses - before
        self.late_rise = float(gains.sum() / self.losses.sum().clamp_min(1e-30))
        return gains

    def _try_other_classes(self, waves: Waves) -> None:
        """Restarts help mostly by finding another wrong class. Those nearest to the likeliest one go first."""
        behind = (self._clean_leads[:, :1] - self._clean_leads) / self._reach()
        behind[:, 0] = behind[:, 1:2].sum(1)  # the runs so far went mostly for the first rival
        idle = 0
        for wave in range(waves.most if behind.shape[1] > 1 else 0):
            nearest, ranks = behind.min(1)
            rows = self._most(-nearest, waves.share)
            self._attack(rows, waves.run, ("targeted", wave), ranks=ranks)
            behind[rows, ranks[rows]] = torch.inf
            idle = idle + 1 if self.late_rise < waves.tolerance else 0
            if idle == 2:
                break

    def _polish(self, first: Run, waves: Waves) -> None:
        """A longer run from each example's best point, and more of them where the loss was still rising."""
        gains = self._attack(self.objective.rows, first, "polish", resume=True)
        for _ in range(waves.most):
            if self.late_rise < waves.tolerance:
                break
            rows = self._most(gains.where(gains > 0, -torch.inf), waves.share)
            gains[rows] = self._attack(rows, waves.run, "polish", resume=True)[rows]

    def _break(self, run: Run, share: float, number: int) -> None:
        """The highest loss need not be a misclassification, so aim at single classes where one is nearly ahead."""
        reach = self._reach()
        hope = self._best_leads.maximum(self._clean_leads + reach) / reach
        # In a small sample one example is points of error, and its one wave has only a few runs.
        waves = max(math.ceil(share), 3 if len(hope) < 64 else 1)
        for wave in range(min(waves, hope.shape[1])):
            best, ranks = hope.max(1)
            rows = self._most(best.masked_fill(self.fooled, -torch.inf), min(share, 1))
            self._attack(rows, run, ("breaking", number, wave), ranks=ranks)
            hope[rows, ranks[rows]] = -torch.inf

    def _reach(self) -> Tensor:
        """How far the search has moved each example's margin: the scale on which its classes are near or far."""
        return (self.margins - self.clean_margins).clamp_min(1e-6)[:, None]

    def _most(self, promise: Tensor, share: float) -> Tensor:
        rows = promise.argsort(descending=True, stable=True)[: max(math.ceil(share * len(promise)), FEWEST_IN_A_WAVE)]
        return rows[promise[rows].isfinite()]
