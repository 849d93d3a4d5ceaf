"""Do the model's gradients point anywhere? If a search without them does better, they are masked."""

from typing import NamedTuple

from torch import Tensor

from flatness.engine.search.ascent import Reached
from flatness.engine.search.objective import joined, rows_of
from flatness.engine.search.patches import push_patches
from flatness.engine.search.points import Points
from flatness.errors import FlatnessError

QUERIES = (6, 24)  # of a first try, and of the second that follows unless the first is far from a refusal
MOST_NON_FINITE = 0.02  # of the images. Each may also spoil the gradient for the weights of its whole batch.


class GradientHealth(NamedTuple):
    zero_gradients: float
    non_finite_gradients: float
    gradient_loss: float
    gradient_free_loss: float


def check_gradients(reference: Points, *, keeps_points: bool) -> GradientHealth:
    """Push patches from where the gradient search ended. If it worked, they find next to nothing more."""
    objective = reference.objective
    rows = objective.rows[: min(max(len(objective) // 16, 4), 32)]
    starts = reference.batches(
        objective.rows[: 4 * len(rows)],
        lambda model, rows: model.gradients(objective.images(rows), objective.goal(rows))[1:],
    )
    gradients = joined(starts)[0].flatten(1)
    is_blind = (gradients.nan_to_num(0, 0, 0) == 0).all(1)
    before, loss_before = reference.margins[rows], float(reference.losses[rows].mean())
    by_gradients, noise = before - reference.clean_margins[rows], 1e-4 * float(reference.clean_logits.abs().mean())
    for queries in QUERIES:
        pushed = _pushed(reference, rows, queries)
        by_patches = pushed.margins - before
        if not is_blind.any() and (by_patches > by_gradients / 8 + noise).float().mean() <= 1 / 8:
            break
    if keeps_points:
        reference.offer(rows, pushed)
    health = GradientHealth(
        zero_gradients=float((gradients == 0).all(1).float().mean()),
        non_finite_gradients=float((~gradients.isfinite()).any(1).float().mean()),
        gradient_loss=loss_before,
        gradient_free_loss=float(objective.loss.of_margins(pushed.margins).mean()),
    )
    if health.non_finite_gradients > MOST_NON_FINITE:
        raise FlatnessError(
            "masked_gradients",
            f"The model's gradients are NaN or infinite for {health.non_finite_gradients:.0%} of the images, so the "
            "search cannot move those pixels, and any figure would flatter the model. Look for 0 / 0, a logarithm or a "
            "root of a negative number, even in the branch that a `where` leaves out, and clamp its input.",
        )
    is_beaten = by_patches > by_gradients / 2 + noise
    # Zero gradients are honest only where the scores do not depend on the image.
    ignores_images = bool((reference.clean_logits == reference.clean_logits[0]).all())
    is_stuck = is_blind.float().mean() > 0.5 or (by_patches > noise)[is_blind[: len(rows)]].sum() > len(rows) / 10
    if is_beaten.float().mean() > 1 / 3 or (is_stuck and not ignores_images):
        raise FlatnessError(
            "masked_gradients",
            f"The model's gradients are masked: {is_blind.float().mean():.0%} of them are zero or not finite, and "
            f"random patches beat the gradient search on {int(is_beaten.sum())} of {len(rows)} images, so any figure "
            "would flatter the model. Export it without thresholds, rounding, `no_grad` or other steps that have no "
            "useful gradient.",
        )
    return health


def _pushed(reference: Points, rows: Tensor, queries: int) -> Reached:
    """In batches of the usual size, as compiling a narrower pass would take longer than all the queries."""

    def work(rows: Tensor) -> Reached:
        start = rows_of(reference.points, rows)
        pushed = push_patches(reference.objective, reference.model, rows, start, queries)
        return reference.levelled(rows, pushed, afresh=True)

    return Reached(*joined(reference.objective.batches(work, rows)))
