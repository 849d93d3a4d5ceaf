"""A baseline's history in coordinates. The page draws it, so that each point is a link and its text never shrinks."""

from typing import NamedTuple

from flatness.reports.history import History, Series
from flatness.reports.wording import number
from flatness.schema.checks import Finding
from flatness.schema.service import Check

REACH = 4  # of an axis, in units of what is allowed
TOP, BOTTOM = 10, 130  # pixels. Across, all is in percent.


class Point(NamedTuple):
    check: Check
    finding: Finding
    x: float
    value: float
    low: float
    high: float
    allowed: float


class Chart(NamedTuple):
    series: Series
    points: list[Point]
    ticks: dict[str, float]  # zero's is first
    half_step: float


def chart_of(history: History, series: Series) -> Chart:
    levels = [level for each in series.findings.values() for level in (0, each.low, each.high, each.allowed)]
    # One gross change must not flatten all the others, so it stays at the edge.
    reach = REACH * max(max(each.allowed, (each.high - each.low) / 2) for each in series.findings.values())
    lowest, highest = max(min(levels), -reach), min(max(levels), reach)

    def height(level: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (min(max(level, lowest), highest) - lowest) / (highest - lowest or 1), 1)

    points = [
        Point(history.checks[place], f, across(history, place + 0.5), *map(height, (f.value, f.low, f.high, f.allowed)))
        for place, f in series.findings.items()
    ]
    marked = [0.0, *(level for level in (lowest, highest) if abs(height(level) - height(0)) > 14)]
    ticks = {
        number(series.figure, level, change=series.is_a_change) if level else "0": height(level) for level in marked
    }
    return Chart(series, points, ticks, across(history, 0.5))


def across(history: History, place: float) -> float:
    return round(100 * place / len(history.checks), 2)
