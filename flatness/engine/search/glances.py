"""Single steps from the images, which show each example's most dangerous class."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from flatness.engine.runner.goal import Goal
from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Reached, climb
from flatness.engine.search.points import Points
from flatness.presets import run_of


class Glances:
    """The best that one step from each image has reached. Those compare fairly, however far the search has got."""

    def __init__(self, points: Points) -> None:
        self._points, self.leads = points, points.clean_leads.clone()
        self.margins = torch.full_like(points.margins, -torch.inf)
        self.favourites = torch.zeros_like(points.predictions)  # as ranks among the rivals

    @property
    def loss(self) -> float:
        return float(self._points.objective.loss.of_margins(self.margins).mean())

    def take(self, rows: Tensor, goal: Callable[[Tensor], Goal]) -> None:
        points, objective = self._points, self._points.objective

        def work(model: Passes, rows: Tensor) -> Reached:
            found = climb(objective, model, rows, objective.images(rows), run_of(1), aim=goal(rows))
            leads, wins = points.leads_at(rows, found.logits), found.margins > self.margins[rows]
            self.favourites[rows] = leads.argmax(1).where(wins, self.favourites[rows])
            self.margins[rows] = found.margins.where(wins, self.margins[rows])
            self.leads[rows] = self.leads[rows].fmax(leads)
            return found

        points.attack(rows, work)


class Rivals:
    """Hands out each example's rivals once each, those first that are `hoped` to come nearest to a margin."""

    def __init__(self, points: Points, tried: Tensor) -> None:
        self._points, self._tried = points, one_hot(tried, points.leads.shape[1]).bool()

    def nearest(self, hoped: Tensor, margins: Tensor, choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Rows, which `choose` picks by their nearness in [0, 1], and every example's rival as a rank."""
        behind = (hoped - margins[:, None]) / self._points.reach_to(margins)[:, None]
        nearness, ranks = behind.masked_fill(self._tried, -torch.inf).max(1)
        rows = choose(nearness.exp())
        self._tried[rows, ranks[rows]] = True
        return rows, ranks
