"""From the points that a search chose to the figures that are reported.

For most models those are the scores that it chose by. A random model's best score is partly luck, so its points are
scored again, on draws that no choice has seen.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.runner.passes import Passes
from flatness.engine.search.objective import Objective, joined, rows_of

DRAWS = 32  # of an example, for its own figures
UNSEEN = 0.2  # of the variance of a mean, which may be left out. Its interval is then a tenth too short at most.
FEW_DRAWS = 4  # where many such means are averaged again


class Judged(NamedTuple):
    losses: Tensor
    errors: Tensor  # whether each example is misclassified or, by a random model, how often
    margins: Tensor  # the search's own, by which any further choice must go

    @property
    def mean_loss(self) -> float:
        return float(self.losses.double().mean())

    def or_higher(self, other: "Judged") -> "Judged":
        wins = other.margins > self.margins
        losses, errors, margins = (new.where(wins, old) for new, old in zip(other, self, strict=True))
        return Judged(losses, errors if errors.is_floating_point() else self.errors | other.errors, margins)


def judged(objective: Objective, model: Passes, points: Tensor | None, margins: Tensor, fooled: Tensor) -> Judged:
    """Of the whole sample, at `points` or at the images. All such calls share their draws, so they compare closely."""
    if not objective.runner.is_random:
        return Judged(objective.loss.of_margins(margins), fooled.clone(), margins.clone())
    return Judged(*afresh(objective, model, points), margins.clone())


def afresh(objective: Objective, model: Passes, points: Tensor | None) -> tuple[Tensor, Tensor]:
    def work(rows: Tensor) -> tuple[Tensor, Tensor]:
        images = objective.images(rows) if points is None else rows_of(points, rows)
        return means(objective, model, rows, images, "sample", DRAWS)

    losses, errors = joined(map(work, objective.rows.split(objective.sharing_draws or model.size)))
    return losses, errors


def most_sharing(objective: Objective, model: Passes, points: Tensor) -> int:
    """How many examples may be judged in one call.

    A model may make one draw for a whole batch. That luck does not average out over its examples, and no interval
    sees it, so it must stay small beside the error that comes from the sample.
    """
    rows = objective.rows[: model.size]
    losses, errors = _drawn(objective, model, rows, rows_of(points, rows), "sharing", DRAWS // 2)
    shares = []
    for table in (losses, errors):  # draws × examples
        shared = table.mean(1).var() - table.var(0).mean() / len(rows)
        shares.append(float(shared / DRAWS / table.mean(0).var().clamp_min(1e-12)))
    return min(max(int(UNSEEN / max(*shares, 1e-9)), 1), model.size) if len(rows) > 1 else 1


def losses_of(
    objective: Objective, model: Passes, rows: Tensor, points: Tensor, margins: Tensor, purpose: object
) -> Tensor:
    """Of one batch. Calls for one `purpose` share their draws."""
    if not objective.runner.is_random:
        return objective.loss.of_margins(margins)
    return means(objective, model, rows, points, purpose, FEW_DRAWS)[0]


def means(
    objective: Objective, model: Passes, rows: Tensor, points: Tensor, purpose: object, draws: int
) -> tuple[Tensor, Tensor]:
    """Each example's loss and error."""
    losses, errors = _drawn(objective, model, rows, points, purpose, draws)
    return losses.mean(0), errors.mean(0)


def _drawn(
    objective: Objective, model: Passes, rows: Tensor, points: Tensor, purpose: object, draws: int
) -> tuple[Tensor, Tensor]:
    logits = model.drawn_logits(points, objective.seed_for("afresh", purpose, int(rows[0])), draws)
    losses = torch.stack([objective.loss.of_margins(objective.margins(each, rows)) for each in logits])
    return losses, (logits.argmax(2) != objective.labels[rows]).float()
