"""A baseline's checks in a row. Each is shown by its own change, since checks end at different numbers of examples."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from flatness.reports.wording import TITLES
from flatness.schema.checks import BY_CLASS, Finding
from flatness.schema.figures import CHECKED
from flatness.schema.service import Check


class Series(NamedTuple):
    """One test, in the checks that made it. For classes, it is the one that did worst in each."""

    title: str
    figure: str
    is_a_change: bool  # or else a figure against its limit
    findings: dict[int, Finding]  # by place


class History(NamedTuple):
    checks: list[Check]  # the oldest first
    series: list[Series]
    moves: list[int]  # the places of the checks before which the baseline had moved


def history_of(checks: Sequence[Check]) -> History:
    """`checks` come oldest first. Those without a verdict are left out."""
    judged, series = [check for check in checks if check.result], []
    for against, figure in ((against, figure) for against in ("baseline", "limit") for figure in (*CHECKED, *BY_CLASS)):
        findings = {
            place: finding
            for place, check in enumerate(judged)
            for finding in reversed(check.result.findings if check.result else ())
            if (finding.against, finding.figure) == (against, figure)
        }
        title = f"{TITLES[BY_CLASS[figure]]} of the worst class" if figure in BY_CLASS else TITLES[figure]
        if findings:
            series.append(Series(title + " (limit)" * (against == "limit"), figure, against == "baseline", findings))
    runs = [[run.checkpoint for run in check.baseline_runs] for check in judged]
    return History(judged, series, [place for place, (old, new) in enumerate(pairwise(runs), 1) if old != new])


def short_name(check: Check) -> str:
    """Its commit, or else its file's name."""
    return str(check.labels["commit"])[:7] if "commit" in check.labels else check.checkpoint_name
