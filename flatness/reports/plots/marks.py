"""What several plots draw."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes

from flatness.reports.plots.layout import is_narrow, ticks_in
from flatness.reports.plots.text import shortened, wrapped
from flatness.reports.wording import TITLES
from flatness.schema.checks import BY_CLASS, Finding
from flatness.schema.figures import Estimate, figures_of
from flatness.schema.studies import OverRuns

Bounded = Estimate | OverRuns | Finding

MOST_MARKERS = 40


def keyed(label: str) -> str:
    """For the legend, which would leave out a name that starts with an underscore."""
    return label and f" {label}"


def band(axes: Axes, places: Sequence[Any], estimates: Sequence[Bounded | None], label: str, **style: Any) -> None:
    """A line through estimates, with their intervals shaded."""
    known = [(place, e.value, *_bounds(e)) for place, e in zip(places, estimates, strict=True) if e]
    if known:
        x, values, lows, highs = zip(*known, strict=True)
        marker = style.pop("marker", "o") * (len(x) <= MOST_MARKERS)
        (line,) = axes.plot(x, values, marker=marker, label=keyed(label), **style)
        axes.fill_between(x, lows, highs, color=line.get_color(), alpha=0.18, linewidth=0)


def whiskers(axes: Axes, places: Sequence[float], estimates: Sequence[Bounded], label: str = "", **style: Any) -> None:
    """Estimates along the horizontal axis, one to a row."""
    values = [estimate.value for estimate in estimates]
    axes.errorbar(
        values, places, xerr=reaches(estimates), fmt=style.pop("marker", "o"), capsize=2.5, label=keyed(label), **style
    )


def reaches(estimates: Sequence[Bounded]) -> list[list[float]]:
    """How far the intervals reach down, and up."""
    return [[abs(_bounds(each)[side] - each.value) for each in estimates] for side in (0, 1)]


def _bounds(estimate: Bounded) -> tuple[float, float]:
    """NaN is not drawn."""
    return (math.nan, math.nan) if estimate.low is None or estimate.high is None else (estimate.low, estimate.high)


def named_whiskers(
    axes: Axes,
    estimates: Mapping[str, Bounded | None],
    figure: str,
    saturated: Collection[str] = (),
    styles: Mapping[str, Mapping[str, Any]] | None = None,
) -> None:
    """One figure, with a row for each name."""
    for row, (name, estimate) in enumerate(estimates.items()):
        if estimate:
            whiskers(axes, [row], [estimate], **(styles or {}).get(name, {"color": "C0"}))
        elif name in saturated:
            axes.text(0.03, row, "saturated", va="center", transform=axes.get_yaxis_transform())
    axes.containers.clear()  # or the layout would take them for series that share each row
    rows_named(axes, [*estimates])
    titled(axes, figure, "x")


def rows_named(axes: Axes, names: Sequence[str]) -> None:
    ems = 10 if is_narrow(axes.figure) else 14
    short = shortened(names, 2 * ems - 2)
    axes.set_yticks(range(len(names)), [wrapped(short[name], ems) for name in names])
    axes.set_ylim(max(len(names), 1) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)


def titled(axes: Axes, figure: str, along: str = "y", *, change: bool = False) -> None:
    figure = BY_CLASS.get(figure, figure)
    axes.set_title(TITLES[figure])
    if figure in figures_of("error"):
        getattr(axes, f"{along}axis").set_major_formatter(ticks_in(" pt" if change else "%", 100))
