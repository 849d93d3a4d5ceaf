"""Landscapes: lines for all checkpoints together, and a map for each surface."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from flatness.reports.plots.marks import legend, mark_saturated, panels, titled
from flatness.schema.results import Landscape


def draw_landscapes(figure: Figure, landscapes: Mapping[str, Landscape]) -> None:
    surfaces = {name: (each.steps, each.surface) for name, each in landscapes.items() if each.surface}
    robust, clean, *maps = panels(figure, 2 + 2 * len(surfaces), most_columns=2)
    for name, landscape in landscapes.items():
        (line,) = robust.plot(landscape.steps, landscape.losses, label=f" {name}")
        clean.plot(landscape.steps, landscape.clean_losses)
        if landscape.standard_errors:
            bounds = np.array(landscape.losses) + np.outer((-1, 1), landscape.standard_errors)
            robust.fill_between(landscape.steps, *bounds, color=line.get_color(), alpha=0.18, linewidth=0)
    ways = {f"{each.settings.direction} direction, length {each.settings.length:g}" for each in landscapes.values()}
    for axes, name in ((robust, "robust_loss"), (clean, "clean_loss")):
        titled(axes, name)
        axes.set_xlabel(f"step along the {ways.copy().pop()}" if len(ways) == 1 else "step")
    legend(robust)
    mark_saturated(figure, landscapes)
    grids = [
        (f"{title} {name}".strip(), steps, grid)
        for name, (steps, surface) in surfaces.items()
        for title, grid in (("Robust loss", surface.losses), ("Clean loss", surface.clean_losses))
    ]
    for axes, (title, steps, grid) in zip(maps, grids, strict=True):
        figure.colorbar(axes.contourf(steps, steps, np.transpose(grid), levels=14, cmap="viridis"))
        axes.set(title=title, xlabel="step along the first direction", ylabel="step along a random one")
        axes.grid(visible=False)
