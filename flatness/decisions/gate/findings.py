"""A check's single tests: a figure or a class against the baseline's runs, or a figure against a limit."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatness.schema.checks import BY_CLASS, Finding, Tolerance, Verdict
from flatness.schema.figures import FIGURES, Estimate
from flatness.schema.results import Measurement
from flatness.schema.settings import AUTO
from flatness.statistics import Mean, paired_share, share, t_quantile

Runs = Sequence[Measurement]

ROUNDING = 1e-4  # of the robust loss. Two exports of one model differ by less, even where a figure is zero.
FEWEST_DEGREES = 3  # of freedom. With fewer, Student's quantile would allow anything.
CLASS_SPREAD_CONFIDENCE = 0.9
CLASSES_LISTED = 10
SUSPECT = 0.85  # of what is allowed: a class that seems to have lost so much needs another look
WIDEST = 3  # times the `auto` tolerance. Runs that would allow more are hardly of one recipe.
# A class's `auto` tolerance is the larger of a number of points and a part of its recall.
CLASS_TOLERANCES = {"class_clean_error": (0.2, 0.4), "class_robust_error": (0.35, 0.7)}


def difference(figure: str, candidate: Measurement, runs: Runs, tolerance: Tolerance, confidence: float) -> Finding:
    mean, before = _mean(figure, candidate, runs), [getattr(run, figure).value for run in runs]
    levels = {
        name: float(np.mean([getattr(run, name).value for run in runs])) for name in FIGURES if getattr(candidate, name)
    }
    rule: Any = FIGURES[figure].tolerance
    allowed, estimate = _amount(tolerance, abs(levels[figure]), rule(levels)), mean.estimate(confidence)
    if FIGURES[figure].kind != "error":
        allowed = max(allowed, ROUNDING * runs[0].robust_loss.value)
    # Where not one loss differs it is the same model, and no unseen example could tell the two apart.
    elif any(candidate.per_example.robust_loss != run.per_example.robust_loss for run in runs):
        estimate = paired_share(_columns(figure, [candidate])[0], _columns(figure, runs).mean(0), confidence)
    against = _against(before, allowed, rule(levels), confidence)
    return Finding(
        figure=figure,
        candidate=getattr(candidate, figure).value,
        standard_error=mean.standard_error,
        verdict=_verdict(estimate, against["allowed"]),
        **dict(estimate) | against,
    )


def classes(figure: str, candidate: Measurement, runs: Runs, tolerance: Tolerance, confidence: float) -> list[Finding]:
    """The classes that did not pass, or else the one that came nearest to failing.

    Few examples can neither show that a class is unharmed, nor tell its loss closely. So one regresses if it lost more
    than is allowed, and certainly half of that, and it passes unless it nearly does so.
    """
    ours, theirs = _columns(BY_CLASS[figure], [candidate])[0], _columns(BY_CLASS[figure], runs)
    labels, names = np.array(candidate.per_example.label), candidate.per_example.class_name
    present, findings = np.unique(labels).tolist(), []
    for label in present:
        rows = np.flatnonzero(labels == label)
        usual, before = theirs[:, rows].mean(0), theirs[:, rows].mean(1).tolist()
        estimate = paired_share(ours[rows], usual, 1 - (1 - confidence) / len(present))
        recall, (least, part) = 1 - float(usual.mean()), CLASS_TOLERANCES[figure]
        auto = max(least, part * recall)
        against = _against(before, _amount(tolerance, recall, auto), auto, CLASS_SPREAD_CONFIDENCE)
        allowed = against["allowed"]
        is_suspect = estimate.low > 0 and estimate.value > SUSPECT * allowed
        is_lost = estimate.low > allowed / 2 and estimate.value > allowed
        findings.append(
            Finding(
                figure=figure,
                label=label,
                class_name=names[rows[0]] if names else None,
                candidate=float(ours[rows].mean()),
                standard_error=float(np.std(ours[rows] - usual)) / len(rows) ** 0.5,
                verdict="regressed" if is_lost else "undecided" if is_suspect else "passed",
                **dict(estimate) | against,
            )
        )
    findings.sort(key=lambda finding: (finding.verdict != "regressed", finding.allowed / 2 - finding.low))
    return [finding for finding in findings if finding.verdict != "passed"][:CLASSES_LISTED] or findings[:1]


def level(figure: str, candidate: Measurement, limit: float, confidence: float) -> Finding:
    values, mean = getattr(candidate.per_example, figure), _mean(figure, candidate)
    estimate = share(values, confidence) if FIGURES[figure].kind == "error" else mean.estimate(confidence)
    return Finding(
        figure=figure,
        against="limit",
        candidate=getattr(candidate, figure).value,
        standard_error=mean.standard_error,
        allowed=limit,
        verdict=_verdict(estimate, limit),
        **dict(estimate),
    )


def _against(values: Sequence[float], tolerated: float, auto: float, confidence: float) -> dict[str, Any]:
    """A change is allowed if it is tolerated, or within the prediction interval for one more run of the recipe."""
    count = len(values)
    spread = float(np.std(values, ddof=1)) if count > 1 else None
    predicted = t_quantile(confidence, max(count - 1, FEWEST_DEGREES)) * (spread or 0) * (1 + 1 / count) ** 0.5
    return {
        "against": "baseline",
        "baseline": np.mean(values),
        "spread": spread,
        "runs_disagree": predicted > max(tolerated, WIDEST * auto),
        "allowed": max(tolerated, min(predicted, WIDEST * auto)),
    }


def _amount(tolerance: Tolerance, whole: float, usual: float) -> float:
    if tolerance == AUTO:
        return usual
    return float(tolerance.rstrip("% ")) / 100 * whole if isinstance(tolerance, str) else tolerance


def _verdict(estimate: Estimate, allowed: float) -> Verdict:
    return "regressed" if estimate.low > allowed else "passed" if estimate.high <= allowed else "undecided"


def _columns(name: str, measurements: Runs) -> NDArray[np.float64]:
    return np.array([getattr(each.per_example, name, None) or () for each in measurements], dtype=np.float64)


def _mean(figure: str, candidate: Measurement, less: Runs = ()) -> Mean:
    """Of a figure, or of its difference from the mean of other models, which had the same examples and draws."""

    def column(name: str) -> NDArray[np.float64]:
        own, *others = (_columns(name, [each])[0] for each in (candidate, *less))
        # Models may have searched more or fewer draws deeply.
        length = max(map(len, (own, *others)))
        own, *others = (np.pad(each, (0, length - len(each))) for each in (own, *others))
        return own - np.mean(others, 0) if others else own

    if not FIGURES[figure].has_draws:
        return Mean.of(column(figure))
    groups = candidate.per_example.draw_group or []
    return Mean.under_draws(column(figure), groups, column(f"{figure}_by_draw"), column(f"{figure}_depth_errors"))
