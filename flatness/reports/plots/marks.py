"""What several plots draw."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from flatness.reports.wording import TITLES
from flatness.schema.figures import Estimate, figures_of
from flatness.schema.results import Landscape, Result
from flatness.schema.studies import OverRuns

Bounded = Estimate | OverRuns

PANEL_INCHES = (4.2, 3.2)


def panels(figure: Figure, count: int, most_columns: int = 3) -> list[Axes]:
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    figure.set_size_inches(PANEL_INCHES[0] * max(columns, 1.6), PANEL_INCHES[1] * rows + 0.3)
    return [figure.add_subplot(rows, columns, place + 1) for place in range(count)]


def band(axes: Axes, places: Sequence[Any], estimates: Sequence[Bounded | None], label: str, **style: Any) -> None:
    """A line through estimates, with their intervals shaded."""
    known = [(place, e.value, *_bounds(e)) for place, e in zip(places, estimates, strict=True) if e]
    if known:
        x, values, lows, highs = zip(*known, strict=True)
        (line,) = axes.plot(x, values, marker="o", markersize=3.5, label=f" {label}" if label else None, **style)
        axes.fill_between(x, lows, highs, color=line.get_color(), alpha=0.18, linewidth=0)


def whiskers(axes: Axes, places: Sequence[float], estimates: Sequence[Bounded], label: str = "", **style: Any) -> None:
    """Estimates along the horizontal axis, one to a row."""
    errors = [[abs(_bounds(e)[side] - e.value) for e in estimates] for side in (0, 1)]
    values = [estimate.value for estimate in estimates]
    axes.errorbar(values, places, xerr=errors, fmt="o", markersize=4, capsize=2.5, label=label and f" {label}", **style)


def _bounds(estimate: Bounded) -> tuple[float, float]:
    """NaN is not drawn."""
    return (math.nan, math.nan) if estimate.low is None or estimate.high is None else (estimate.low, estimate.high)


def named_whiskers(axes: Axes, estimates: Mapping[str, Bounded | None], figure: str, **style: Any) -> None:
    """One figure, with a row for each name."""
    known = {row: estimate for row, estimate in enumerate(estimates.values()) if estimate}
    if known:
        whiskers(axes, [*known], [*known.values()], **style)
    rows_named(axes, [*estimates])
    titled(axes, figure, "x")


def rows_named(axes: Axes, names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), [name if len(name) <= 36 else f"…{name[-35:]}" for name in names])
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.grid(axis="y", visible=False)


def titled(axes: Axes, figure: str, along: str = "y") -> None:
    axes.set_title(TITLES[figure])
    if figure in figures_of("error"):
        getattr(axes, f"{along}axis").set_major_formatter(PercentFormatter(1))


def legend(axes: Axes) -> None:
    """For the whole figure, above its panels, from what one of them shows."""
    handles, labels = axes.get_legend_handles_labels()
    if len(labels) > 1:
        axes.figure.legend(handles, labels, loc="outside upper center", ncols=min(len(labels), 5))


def mark_saturated(figure: Figure, results: Mapping[str, Result | Landscape]) -> None:
    if saturated := [name for name, result in results.items() if result.saturated]:
        which = f" ({', '.join(saturated)[:80]})" if any(saturated) else ""
        figure.supxlabel(f"Saturated{which}: at this ε, losses and flatness show only how large the logits are.")


def nothing_yet(figure: Figure, message: str) -> None:
    figure.set_size_inches(6, 1.2)
    figure.text(0.5, 0.5, message, ha="center", va="center")
