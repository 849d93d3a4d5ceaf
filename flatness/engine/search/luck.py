"""The points of a random model.

Its best score is partly luck. So the search's scores only choose, and figures come from draws that no choice has seen.
"""

from functools import cached_property

from torch import Tensor

from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Reached
from flatness.engine.search.joint import Worst
from flatness.engine.search.objective import joined, rows_of
from flatness.engine.search.points import Judged, Points

DRAWS = 32  # of an example, for its own figures
UNSEEN = 0.2  # of the variance of a mean, which may be left out. Its interval is then a tenth too short at most.
FEW_DRAWS = 4  # where many such means are averaged again


class LuckyPoints(Points):
    has_luck = True
    _judged: Judged | None = None  # until the next offer

    def judged(self) -> Judged:
        self._judged = self._judged or self._afresh(self.model, self.points, self.margins.clone())
        return self._judged

    @cached_property
    def judged_clean(self) -> Judged:
        return self._afresh(self.model, None, self.clean_margins)

    def judged_worst(self, worst: Worst) -> Worst:
        model = self.objective.runner.at(self.model.weights + worst.shift)
        return worst._replace(losses=self._afresh(model, worst.points, self.margins).losses, shortfall=None)

    def judged_losses(self, model: Passes, rows: Tensor, points: Tensor, margins: Tensor, purpose: object) -> Tensor:
        return self.drawn(model, rows, points, purpose, FEW_DRAWS)[0].mean(0)

    def levelled(self, rows: Tensor, found: Reached, *, afresh: bool = False) -> Reached:
        """Margins are alike only within one batch, so the kept points are scored again beside `found`."""

        def margins(points: Tensor) -> Tensor:
            seed = self.objective.seed_for("levelling")
            logits = self.model.drawn_logits(points, seed, DRAWS // 2).mean(0) if afresh else self.model.logits(points)
            return self.objective.margins(logits, rows)

        gains = (margins(found.points) if afresh else found.margins) - margins(rows_of(self.points, rows))
        return found._replace(margins=self.margins[rows] + gains)

    def offer(self, rows: Tensor, found: Reached) -> None:
        self._judged = None
        super().offer(rows, found)

    def drawn(self, model: Passes, rows: Tensor, points: Tensor, purpose: object, draws: int) -> list[Tensor]:
        """Losses, errors and predictions of a batch, as draws × examples. Calls for one `purpose` share draws."""
        objective = self.objective
        logits = model.drawn_logits(points, objective.seed_for("afresh", purpose, int(rows[0])), draws)
        losses = objective.loss.of_margins(objective.margins(logits.flatten(0, 1), rows.repeat(draws))).view(draws, -1)
        return [losses, (logits.argmax(2) != objective.labels[rows]).float(), logits.argmax(2)]

    @cached_property
    def _narrow(self) -> Passes:
        return self.model  # whose batches are not padded

    def _afresh(self, model: Passes, points: Tensor | None, margins: Tensor) -> Judged:
        """Of the whole sample, at `points` or the images. All such calls share their draws, so they compare closely."""

        def work(rows: Tensor) -> list[Tensor]:
            images = self.objective.images(rows) if points is None else rows_of(points, rows)
            losses, errors, predictions = self.drawn(model, rows, images, "sample", DRAWS)
            return [losses.mean(0), errors.mean(0), predictions.mode(0).values]

        runner = self.objective.runner
        runner.most_sharing = runner.most_sharing or self._most_sharing()
        losses, errors, predictions = joined(map(work, self.objective.rows.split(runner.most_sharing)))
        return Judged(losses, errors, predictions, margins)

    def _most_sharing(self) -> int:
        """How many examples may be judged in one call.

        A model may make one draw for a whole batch. That luck does not average out over its examples, and no interval
        sees it. So it must stay small beside each example's own, which is all that two like models differ by.
        """
        rows, shares = self.objective.rows[: self.model.size], []
        for table in self.drawn(self.model, rows, rows_of(self.points, rows), "sharing", 2 * DRAWS)[:2]:
            own = table.var(0).mean().clamp_min(1e-12)
            shares.append(float(table.mean(1).var() / own) - 1 / len(rows))
        return min(1 + int(UNSEEN / max(*shares, 1e-9)), self.model.size) if len(rows) > 1 else 1
