"""Landscapes: lines for all checkpoints together, and a map for each surface."""

from collections.abc import Mapping

import numpy as np
from matplotlib.figure import Figure

from flatness.reports.plots.captions import captions_of, styles_of
from flatness.reports.plots.layout import panels, ticks_in
from flatness.reports.plots.marks import keyed, titled
from flatness.schema.results import Landscape


def draw_landscapes(figure: Figure, landscapes: Mapping[str, Landscape]) -> list[str]:
    styles = styles_of(landscapes)
    grids = [
        (f"{title} of {styles[name]['label']}" if name else title, each.steps, grid)
        for name, each in landscapes.items()
        if each.surface
        for title, grid in (("Robust loss", each.surface.losses), ("Clean loss", each.surface.clean_losses))
    ]
    robust, clean, *maps = panels(figure, 2 + len(grids))
    for name, landscape in landscapes.items():
        colour = styles[name]["color"]
        robust.plot(landscape.steps, landscape.losses, color=colour, label=keyed(styles[name]["label"]))
        clean.plot(landscape.steps, landscape.clean_losses, color=colour)
        if landscape.standard_errors:
            bounds = np.array(landscape.losses) + np.outer((-1, 1), landscape.standard_errors)
            robust.fill_between(landscape.steps, *bounds, color=colour, alpha=0.18, linewidth=0)
    ways = {f"{each.settings.direction} direction, length {each.settings.length:g}" for each in landscapes.values()}
    for axes, name in ((robust, "robust_loss"), (clean, "clean_loss")):
        titled(axes, name)
        axes.set_xlabel(f"step along the {ways.copy().pop()}" if len(ways) == 1 else "step along each one's direction")
    for axes, (title, steps, grid) in zip(maps, grids, strict=True):
        contours = axes.contourf(steps, steps, np.transpose(grid), levels=14, cmap="viridis")
        figure.colorbar(contours, cax=axes.inset_axes((1.03, 0, 0.04, 1)), format=ticks_in())
        axes.set(title=title, xlabel="step along the first direction", ylabel="step along a random one")
        axes.grid(visible=False)
    return [*captions_of(landscapes)]
