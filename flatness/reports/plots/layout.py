"""Where things go, in inches: a heading, and under it panels that are each as high as their contents need."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, FuncFormatter, MaxNLocator
from matplotlib.transforms import BboxTransformTo, ScaledTranslation

from flatness.reports.plots.text import EM, POINTS, elided, width, wrapped

NARROW, WIDE = 3.4, 8.8  # a picture's width. More than two columns widen it.
MARGIN, LINE, ROW, CURVE = 0.08, 0.18, 0.21, 2.1
HEADING_POINTS, PANEL_POINTS = 12, 10


def is_narrow(figure: Any) -> bool:
    return bool(figure.get_figwidth() <= NARROW)


def panels(figure: Figure, count: int, most_columns: int = 2) -> list[Axes]:
    rows = math.ceil(count / (1 if is_narrow(figure) else most_columns))
    columns = math.ceil(count / rows)
    if columns > 2:
        figure.set_figwidth(WIDE / 2 * columns)
    grid = figure.add_gridspec(rows, columns)
    for place in range(count):
        axes = figure.add_subplot(grid[place])
        axes.yaxis.set_major_locator(_locator(5))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(ticks_in())
    return figure.axes


def ticks_in(unit: str = "", scale: float = 1) -> FuncFormatter:
    return FuncFormatter(partial(_tick, unit, scale))  # a lambda would keep the figure from being pickled


def _tick(unit: str, scale: float, value: float, _: object) -> str:
    return f"{round(value * scale, 12):zg}{unit}".replace("-", "\N{MINUS SIGN}")


def arrange(figure: Figure, title: str, captions: Sequence[str]) -> None:
    top, boxes = _heading(figure, title, captions), {}
    columns = getattr(figure.axes[0].get_gridspec(), "ncols", 1) if figure.axes else 1
    cell = figure.get_figwidth() / columns
    for first in range(0, len(figure.axes), columns):
        row = figure.axes[first : first + columns]
        sides = [_fitted(axes, cell) for axes in row]
        top += 0.2 + LINE * max(len(axes.get_title().splitlines()) for axes in row) + max(map(_height, row))
        for column, (axes, (left, across)) in enumerate(zip(row, sides, strict=True)):
            boxes[axes] = (column * cell + left, top, across, max(map(_height, row)))
        top += max(map(_below, row))
    figure.set_figheight(height := top + MARGIN)
    for axes, (left, bottom, across, up) in boxes.items():
        axes.set_position((left / (cell * columns), 1 - bottom / height, across / (cell * columns), up / height))


def _heading(figure: Figure, title: str, captions: Sequence[str]) -> float:
    """The title, the captions and the legend, one under another. Gives where they end."""
    from_top = figure.dpi_scale_trans + ScaledTranslation(0, 1, BboxTransformTo(figure.bbox))
    room, top = figure.get_figwidth() - 3 * MARGIN, MARGIN

    def height(artist: Artist) -> float:
        return float(artist.get_window_extent().height / figure.dpi + MARGIN)

    heading = elided(title, 2.5 * room * 72 / HEADING_POINTS)
    for text, points in ((heading, HEADING_POINTS), *((caption, POINTS) for caption in captions)):
        if text:
            lines = wrapped(text, room * 72 / points)
            top += height(figure.text(MARGIN, -top, lines, size=points, va="top", transform=from_top))
    keys = {label: key for axes in figure.axes for key, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if keys:
        columns = max(int(room / EM / (max(map(width, keys)) + 3)), 1)
        place: Any = {"loc": "upper left", "bbox_to_anchor": (MARGIN, -top), "bbox_transform": from_top}
        top += height(figure.legend(keys.values(), keys, ncols=columns, **place))
    return top


def _fitted(axes: Axes, cell: float) -> tuple[float, float]:
    """Fit a panel's text into its cell. Gives the room to the left of its axes, and their width."""
    labels = axes.get_yticklabels()
    left = max(_widest(labels) + 0.2 + LINE * bool(axes.get_ylabel()), 0.55 if labels else 0.3)
    across = cell - left - (0.8 if axes.child_axes else 0.32)
    title = wrapped(axes.get_title(), (cell - 3 * MARGIN) * 72 / PANEL_POINTS)
    axes.set_title(title, x=(MARGIN - left) / across, y=1, ha="left", size=PANEL_POINTS)
    axes.set_xlabel(wrapped(axes.get_xlabel(), across / EM))
    if not isinstance(axes.xaxis.get_major_locator(), FixedLocator):
        low, high = axes.get_xlim()
        for bins in range(6, 0, -1):
            axes.xaxis.set_major_locator(_locator(bins))
            first, second, *_ = axes.get_xticks()
            if across * (second - first) / (high - low) > _widest(axes.get_xticklabels()) + EM:
                break
    return left, across


def _locator(bins: int) -> MaxNLocator:
    return MaxNLocator(bins, steps=[1, 2, 5, 10], integer=True, min_n_ticks=min(bins, 3))


def _widest(labels: Sequence[Any]) -> float:
    return EM * max((width(label.get_text()) for label in labels), default=0)


def _height(axes: Axes) -> float:
    """Rows run downwards, and a row is higher where several series share it or its name has several lines."""
    rows, _ = axes.get_ylim()
    lines = max((len(label.get_text().splitlines()) for label in axes.get_yticklabels()), default=1)
    return (rows + 0.6) * max(ROW * lines, 0.1 * len(axes.containers)) if axes.yaxis_inverted() else CURVE


def _below(axes: Axes) -> float:
    upright = [label for label in axes.get_xticklabels() if label.get_rotation()]
    return 0.1 + max(_widest(upright), LINE) + LINE * len(axes.get_xlabel().splitlines())
