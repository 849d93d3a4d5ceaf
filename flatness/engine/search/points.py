"""Each example's worst point so far, under fixed weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar, NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Reached, chosen, reached
from flatness.engine.search.balls import WeightBall
from flatness.engine.search.joint import Worst
from flatness.engine.search.objective import Objective, leads, put_rows, rows_of
from flatness.errors import FlatnessError
from flatness.inputs.datasets.split import Array

Value = TypeVar("Value")

RIVALS = 9  # the likeliest wrong classes, which the search aims at one by one
HOPE = 0.2  # of its reach, which a run may add to an example's margin


@dataclass
class Lessons:
    """What the search under the model's own weights showed. What did not pay there is not tried under ν."""

    glanced: Tensor  # each rival's highest lead after one step
    has_rivals: bool = False  # other classes than the first step's added much
    climbing: float = 0.0  # the share of the loss that a short run added to the first step
    is_rugged: bool = False  # longer runs added much


class Judged(NamedTuple):
    losses: Tensor
    errors: Tensor  # whether each example is misclassified or, by a random model, how often
    predictions: Tensor  # of a random model, the commonest
    margins: Tensor  # the search's own, by which any further choice must go

    @property
    def mean_loss(self) -> float:
        return float(self.losses.double().mean())

    def or_higher(self, other: "Judged") -> "Judged":
        wins = other.margins > self.margins
        higher = Judged(*(new.where(wins, old) for new, old in zip(other, self, strict=True)))
        return higher if higher.errors.is_floating_point() else higher._replace(errors=self.errors | other.errors)


class Points:
    """They start at the images themselves, or at `points`, which are then moved in place.

    Every measure comes through a `judged` method. Here those give the scores that the search chose by.
    """

    has_luck: ClassVar[bool] = False  # in those scores

    def __init__(
        self, objective: Objective, weights: Tensor, points: Tensor | None = None, clean_logits: Tensor | None = None
    ) -> None:
        self.objective, self.model = objective, objective.runner.at(weights)
        logits = objective.logits(self.model, points)
        self.points = objective.images(objective.rows) if points is None else points
        self.margins, self.predictions = objective.margins(logits), logits.argmax(1)
        self.fooled = self.predictions != objective.labels
        self.clean_logits = logits if clean_logits is None else clean_logits
        self.clean_margins = objective.margins(self.clean_logits)
        self.clean_fooled = self.clean_logits.argmax(1) != objective.labels
        ranked = leads(self.clean_logits, objective.labels).topk(min(RIVALS, objective.runner.classes - 1))
        self.clean_leads, self.rivals = ranked
        self.leads = self.leads_at(objective.rows, logits)  # each rival's highest, at any point
        self.lessons = Lessons(self.clean_leads)
        self.late_rise = 0.0  # the share of the loss that the last of the long runs added
        self.shortfall: float | None = None  # what far more search would add to the mean loss, if that was estimated

    @classmethod
    def at_the_images(cls, objective: Objective) -> Self:
        return cls(objective, objective.runner.weights)

    def under(self, weights: Tensor, points: Tensor) -> Self:
        """A search for other weights nearby, which goes by the same clean logits."""
        return type(self)(self.objective, weights, points, self.clean_logits)

    @property
    def losses(self) -> Tensor:
        return self.objective.loss.of_margins(self.margins)

    @property
    def mean_loss(self) -> float:
        return float(self.losses.double().mean())

    @property
    def needs_worst_points(self) -> bool:
        return self.objective.keeps_points or self.has_luck

    def judged(self) -> Judged:
        return Judged(self.losses, self.fooled.clone(), self.predictions.clone(), self.margins.clone())

    @cached_property
    def judged_clean(self) -> Judged:
        losses = self.objective.loss.of_margins(self.clean_margins)
        return Judged(losses, self.clean_fooled, self.clean_logits.argmax(1), self.clean_margins)

    def judged_worst(self, worst: Worst) -> Worst:
        return worst

    def judged_losses(self, model: Passes, rows: Tensor, points: Tensor, margins: Tensor, purpose: object) -> Tensor:
        """Of a batch of `points` that have `margins` under `model`. Calls for one `purpose` compare closely."""
        return self.objective.loss.of_margins(margins)

    def levelled(self, rows: Tensor, found: Reached, *, afresh: bool = False) -> Reached:
        """`found`, with margins that compare with those kept. If it was fitted to scores, that must be `afresh`."""
        return found

    def reach_to(self, margins: Tensor) -> Tensor:
        """How far a search moves each example's margin: the scale on which anything is near or far for it.

        One that has hardly moved may only be stuck, so the others count too. Where a blur helps, that is the rule.
        """
        own = (margins - self.clean_margins).nan_to_num(0, 0, 0).clamp_min(0)
        others = own.mean()
        return (own.maximum(others) if self.objective.threat.blur else own.lerp(others, 0.3)).clamp_min(1e-6)

    def promise(self) -> Tensor:
        """What a run might add to each example's loss."""
        hoped = self.objective.loss.of_margins(self.margins + HOPE * self.reach_to(self.margins))
        return (hoped - self.losses).nan_to_num(0, 0, 0)

    def attack(self, rows: Tensor, work: Callable[[Passes, Tensor], Reached]) -> None:
        """Offer what `work` reaches on each batch of `rows`."""
        list(self.batches(rows, lambda model, part: self.offer(part, self.levelled(part, work(model, part)))))

    def batches(self, rows: Tensor, work: Callable[[Passes, Tensor], Value]) -> Iterator[Value]:
        """A few rows get small batches, to keep the cores busy."""
        model = self.model if len(rows) >= 2 * self.model.size else self._narrow
        return self.objective.runner.map(partial(work, model), rows.split(model.size) if len(rows) else ())

    @cached_property
    def _narrow(self) -> Passes:
        runner = self.objective.runner
        narrow = runner.at(self.model.weights, runner.plan.narrow_batch(len(self.objective)))
        return self.model if narrow.size == self.model.size else narrow  # each prepares its own weights

    def score(self, points: Tensor) -> None:
        """Offer a point for each example."""

        def work(model: Passes, rows: Tensor) -> Reached:
            return reached(self.objective, rows, part := rows_of(points, rows), model.logits(part))

        self.attack(self.objective.rows, work)

    def offer(self, rows: Tensor, found: Reached) -> None:
        """Keep what is worse than anything so far. Threads may offer different rows at once."""
        wins = (found.margins > self.margins[rows]) & found.margins.isfinite()
        put_rows(self.points, rows, chosen(wins, found.points, rows_of(self.points, rows)))
        self.margins[rows] = found.margins.where(wins, self.margins[rows])
        self.predictions[rows] = found.logits.argmax(1).where(wins, self.predictions[rows])
        self.fooled[rows] |= found.fooled & ~found.margins.isnan()
        self.leads[rows] = self.leads[rows].fmax(self.leads_at(rows, found.logits))

    def against(self, ranks: Tensor, rows: Tensor) -> Goal:
        """`ranks` names one rival for each example of the sample."""
        return self.objective.goal(rows, self.rivals[rows, ranks[rows]])

    def leads_at(self, rows: Tensor, logits: Tensor) -> Tensor:
        return leads(logits, self.objective.labels[rows]).gather(1, self.rivals[rows])


def share_added(before: float, after: float) -> float:
    """Of a mean loss, which may be zero."""
    return (after - before) / max(after, 1e-30)


def rises(perturbed: Tensor, unperturbed: Tensor, ball: WeightBall) -> Array:
    """Of losses. A ball that holds only ν = 0 has none: the two then differ by how their batches were rounded."""
    return finite((perturbed - unperturbed).where(ball.has_room, 0), ball.radius)


def finite(losses: Tensor, radius: float) -> Array:
    values = losses.cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise FlatnessError(
            "non_finite_output",
            f"The model's scores overflow or are NaN when its weights move by {radius:g}. Use a smaller radius.",
        )
    return values
