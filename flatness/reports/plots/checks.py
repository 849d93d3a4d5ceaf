"""One check's findings, and a baseline's checks over time."""

from collections.abc import Sequence

from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from flatness.reports.findings import finding_name
from flatness.reports.plots.marks import band, legend, nothing_yet, panels, titled, whiskers
from flatness.reports.wording import conditions
from flatness.schema.checks import BY_CLASS, Comparison
from flatness.schema.figures import CHECKED, Estimate
from flatness.schema.service import Check

COLOURS = {"passed": "#2e9e5b", "regressed": "#d9534f", "undecided": "#d99a1f"}


def draw_comparison(figure: Figure, comparison: Comparison) -> None:
    rows = panels(figure, len(comparison.findings), most_columns=1)
    figure.set_size_inches(8, 0.62 * len(rows) + 0.4)
    for axes, finding in zip(rows, comparison.findings, strict=True):
        whiskers(axes, [0], [Estimate(**dict(finding))], color=COLOURS[finding.verdict])
        axes.axvline(finding.allowed, color="grey", linestyle="--")
        if finding.against == "baseline":
            axes.axvline(0, color="grey", linewidth=0.8)
        titled(axes, BY_CLASS.get(finding.figure, finding.figure), "x")
        axes.set(title="", yticks=[0], yticklabels=[finding_name(finding)[:50]])
        axes.grid(visible=False)
    rows[0].set_title(
        f"{'Change from the baseline (solid)' if comparison.baseline else 'Each figure'}, and what is allowed (dashed)"
    )


def draw_history(figure: Figure, checks: Sequence[Check]) -> None:
    """Of those checks that were asked as the latest was: others' figures are not comparable."""
    done = [(check, check.result) for check in checks if check.result and check.result.baseline]
    if not done:
        return nothing_yet(figure, "No check has used this baseline.")

    def asked(check: Check, result: Comparison) -> object:
        varying = {"examples", "sweeps", "seed", "measures", "epsilons", "average_radii", "worst_radii"}  # by look
        return check.dataset, result.candidate.settings.model_dump(exclude=varying)

    done = [(check, result) for check, result in done if asked(check, result) == asked(*done[-1])]
    latest = done[-1][1].candidate
    figures = [name for name in CHECKED if any(getattr(result.candidate, name) for _, result in done)]
    for axes, name in zip(panels(figure, len(figures)), figures, strict=True):
        shown = [(check.created, result) for check, result in done if getattr(result.candidate, name)]
        baselines = [getattr(result.baseline, name) for _, result in shown]
        band(axes, [time for time, _ in shown], baselines, "baseline", drawstyle="steps-post")
        for verdict, colour in COLOURS.items():
            if points := [(time, getattr(r.candidate, name).value) for time, r in shown if r.verdict == verdict]:
                axes.plot(*zip(*points, strict=True), "D", color=colour, markersize=4.5, label=f" {verdict}")
        titled(axes, name)
        axes.xaxis.set_major_locator(locator := AutoDateLocator(maxticks=6, minticks=2))
        axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
    legend(figure.axes[0])
    figure.supxlabel(f"{done[-1][0].dataset}; lately {conditions(latest.settings)}; times in UTC", fontsize="small")
    return None
