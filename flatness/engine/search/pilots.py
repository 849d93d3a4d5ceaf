"""The search over δ for a random model.

Short runs would show mostly their luck, and a second run forgets what the first had averaged out. So every example gets
one long run. A few then try another kind, and the rest follow if that gained on fresh draws.
"""

import torch
from torch import Tensor

from flatness.engine.runner.passes import FIRST_DRAWS, Passes
from flatness.engine.search.ascent import Reached, climb
from flatness.engine.search.luck import LuckyPoints
from flatness.engine.search.objective import rows_of
from flatness.engine.search.points import share_added
from flatness.engine.search.waves import GROWTH, LONG
from flatness.presets import Effort, Run, run_of

PILOTS, FEWEST_PILOTS = 12, 12  # one example in so many tries a kind of run
JUDGING_DRAWS = 16
REFINING = Run(tuple(torch.linspace(0.5, 0.05, LONG).tolist()))


def converge_random(points: LuckyPoints, effort: Effort) -> None:
    """Other classes first, and then more draws for each gradient. Later searches keep the number that paid."""
    runner, effort = points.objective.runner, effort.finer(points.objective.loss.dullness)
    runner.draws_per_step = FIRST_DRAWS
    _run(points, points.objective.rows, None, from_images=True)
    for rank in range(1, points.rivals.shape[1]):
        if not _pays(points, effort, rank):
            break
    while GROWTH * runner.draws_per_step <= effort.longest / 3:
        runner.draws_per_step *= GROWTH
        if not _pays(points, effort, None):
            runner.draws_per_step //= GROWTH
            return
    points.shortfall = points.late_rise * points.mean_loss / GROWTH  # gains fall as the draws grow


def _pays(points: LuckyPoints, effort: Effort, rank: int | None) -> bool:
    """If so, every example has had it. If not, `shortfall` is what it would have added."""
    promise, order = points.promise().sort(descending=True, stable=True)
    order = order[promise > effort.tolerance * points.mean_loss]
    stride = min(max(len(order) // FEWEST_PILOTS, 1), PILOTS)
    is_pilot = torch.arange(len(order), device=order.device) % stride == stride // 2
    pilots = order[is_pilot]

    def total() -> float:
        def work(model: Passes, rows: Tensor) -> Tensor:
            return points.drawn(model, rows, rows_of(points.points, rows), "pilot", JUDGING_DRAWS)[0].mean(0).sum()

        return float(sum(points.batches(pilots, work)))

    before = total()
    _run(points, pilots, rank, from_images=rank is not None)
    gain = max(total() - before, 0) * stride / len(points.objective)
    points.late_rise = share_added(points.mean_loss, points.mean_loss + gain)
    points.shortfall = gain * (1 - 1 / stride)
    if points.late_rise < effort.notable:
        return False
    _run(points, order[~is_pilot], rank, from_images=rank is not None)
    return True


def _run(points: LuckyPoints, rows: Tensor, rank: int | None, *, from_images: bool) -> None:
    objective = points.objective

    def work(model: Passes, rows: Tensor) -> Reached:
        aim = None if rank is None else objective.goal(rows, points.rivals[rows, rank])
        start, run = (objective.images(rows), run_of(LONG)) if from_images else (rows_of(points.points, rows), REFINING)
        return climb(objective, model, rows, start, run, ("pilot", rank), aim, LONG // 2)

    points.attack(rows, work)
