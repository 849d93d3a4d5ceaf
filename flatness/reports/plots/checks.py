"""One check's findings, and a baseline's checks in a row."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flatness.reports.findings import finding_name
from flatness.reports.history import History, Series, history_of, short_name
from flatness.reports.plots.captions import captions_of
from flatness.reports.plots.layout import is_narrow, panels
from flatness.reports.plots.marks import keyed, reaches, rows_named, titled, whiskers
from flatness.reports.plots.text import shortened
from flatness.reports.wording import conditions, what_differs
from flatness.schema.checks import BY_CLASS, Comparison
from flatness.schema.service import Check

COLOURS = {"passed": "#2e9e5b", "regressed": "#d9534f", "undecided": "#d99a1f"}
MARKERS = {"passed": "o", "regressed": "X", "undecided": "D"}
CLASS_RULE = "A class regresses if its point is past what is allowed, and its whole interval past half of that."
BY_LOOK = ("examples", "sweeps", "seed", "the sample")  # what differs between checks that ended at different looks


def draw_comparison(figure: Figure, comparison: Comparison) -> list[str]:
    findings = comparison.findings
    classes = shortened(each.class_name or "" for each in findings)
    for axes, finding in zip(panels(figure, len(findings)), findings, strict=True):
        is_a_change = finding.against == "baseline"
        whiskers(axes, [0], [finding], color=COLOURS[finding.verdict])
        axes.axvline(finding.allowed, color="grey", linestyle="--", label=keyed("allowed"))
        if is_a_change:
            axes.axvline(0, color="grey", linewidth=0.8, label=keyed("no change"))
        rows_named(axes, [])
        titled(axes, finding.figure, "x", change=is_a_change)
        name = finding_name(finding.model_copy(update={"class_name": classes[finding.class_name or ""]}))
        axes.set_title(f"{name}: {finding.verdict}")
    against = {"baseline": "changes from the baseline", "limit": "figures against their limits"}
    shown = " and ".join(dict.fromkeys(against[each.against] for each in findings))
    return [
        *captions_of({"": comparison.candidate}),
        f"{comparison.verdict.capitalize()}. These are {shown}, with their intervals.",
        CLASS_RULE * any(each.figure in BY_CLASS for each in findings),
    ]


def draw_history(figure: Figure, checks: Sequence[Check]) -> list[str]:
    history = history_of(checks)
    if not history.series:
        return ["No check of this baseline has a verdict yet."]
    for axes, series in zip(panels(figure, len(history.series)), history.series, strict=True):
        _series(axes, series)
        _checks_along(axes, history)
    results = [check.result.candidate for check in history.checks if check.result]
    differing = what_differs(results, *BY_LOOK)
    return [
        f"The latest check: {conditions(results[-1].settings)}",
        "Each check's change from the baseline that it had, or its figure against a limit. The oldest is on the left.",
        f"Not all are comparable: they differ in {differing}." * bool(differing),
        CLASS_RULE * any(series.figure in BY_CLASS for series in history.series),
    ]


def _series(axes: Axes, series: Series) -> None:
    for verdict, colour in COLOURS.items():
        if own := {place: each for place, each in series.findings.items() if each.verdict == verdict}:
            values, errors = [each.value for each in own.values()], reaches([*own.values()])
            axes.errorbar([*own], values, errors, fmt=MARKERS[verdict], ms=5, color=colour, label=keyed(verdict))
    places, allowed = [*series.findings], [each.allowed for each in series.findings.values()]
    starts, ends = ([place + side for place in places] for side in (-0.4, 0.4))
    axes.hlines(allowed, starts, ends, color="grey", linewidth=2, label=keyed("allowed"))
    if series.is_a_change:
        axes.axhline(0, color="grey", linewidth=0.8, label=keyed("no change"))
    titled(axes, series.figure, change=series.is_a_change)
    axes.set_title(series.title)


def _checks_along(axes: Axes, history: History) -> None:
    for place in history.moves:
        axes.axvline(place - 0.5, color="C0", linestyle=":", label=keyed("baseline moved"))
    names = [short_name(check) for check in history.checks]
    places = range(len(names))[:: -math.ceil(len(names) / (10 if is_narrow(axes.figure) else 16))]
    short = shortened(names, 11)
    axes.set_xticks(places, [short[names[place]] for place in places], rotation=90)
    axes.set_xlim(-0.6, len(names) - 0.4)
    axes.grid(axis="x", visible=False)
