"""The verdict on one look."""

from collections.abc import Sequence

import numpy as np

from flatness.decisions.fingerprint import differences
from flatness.decisions.gate.findings import Runs, classes, difference, level
from flatness.decisions.gate.looks import EARLY, Look, compared_figures, limited_figures
from flatness.errors import FlatnessError
from flatness.schema.checks import BY_CLASS, Comparison, Finding, Policy, Temperature, Verdict, Worsened
from flatness.schema.figures import figures_of
from flatness.schema.results import Measurement

WORSENED_EXAMPLES = 10
SCALED = figures_of("loss", "flatness")  # these change with the logits' scale, and errors do not


def compare(
    candidate: Measurement,
    runs: Runs,
    policy: Policy,
    look: Look,
    settled: Sequence[Finding] = (),
    tempered: Measurement | None = None,
) -> Comparison:
    """`settled` are limits that an earlier look has judged for good. `tempered` is the candidate at the runs' scale."""
    if differing := differences([candidate, *runs]):
        raise FlatnessError("incomparable_results", f"The results differ in {', '.join(differing)}. Measure all alike.")
    compared = compared_figures(candidate.settings, policy) if runs else []
    limited = limited_figures(candidate.settings, policy)
    # Bonferroni's correction. A false alarm needs the lower bound to be wrong, which has half of an interval's rate.
    confidence = 1 - min(2 * look.error_rate / (len(compared) + len(limited)), 0.5)

    def changes(of: Measurement, figure: str) -> list[Finding]:
        test = figure, of, runs, getattr(policy.tolerances, figure), confidence
        return classes(*test) if figure in BY_CLASS else [difference(*test)]

    findings, temperature = [each for figure in compared for each in changes(candidate, figure)], None
    if tempered:
        left = {figure: changes(tempered, figure)[0] for figure in compared if figure in SCALED}
        failed = [each for each in findings if each.figure in left and each.verdict != "passed"]
        is_gone = [left[each.figure].value <= min(each.allowed, each.value / 2) for each in failed]
        temperature = Temperature(
            ratio=tempered.settings.temperature / candidate.settings.temperature,
            findings=[*left.values()],
            explains=bool(failed) and all(is_gone) and not candidate.saturated,
        )
        if policy.ignore_temperature:
            findings = [left.get(each.figure, each) for each in findings]
    known = {each.figure: each for each in settled}
    findings += [known.get(f) or level(f, candidate, getattr(policy.limits, f), confidence) for f in limited]
    return Comparison(
        verdict=verdict_of(findings),
        findings=findings,
        worsened=_worsened(tempered if tempered and policy.ignore_temperature else candidate, runs) if runs else [],
        examples=len(candidate.per_example.index),
        looks=max(look.number, 1),
        ended_early=look.number == EARLY,
        temperature=temperature,
        policy=policy,
        candidate=candidate.result,
        baseline=runs[0].result if runs else None,
    )


def verdict_of(findings: Sequence[Finding]) -> Verdict:
    verdicts = {finding.verdict for finding in findings}
    return "regressed" if "regressed" in verdicts else "undecided" if "undecided" in verdicts else "passed"


def _worsened(candidate: Measurement, runs: Runs) -> list[Worsened]:
    ours, before = candidate.per_example, np.mean([run.per_example.robust_loss for run in runs], 0)
    rises = ours.robust_loss - before
    return [
        Worsened(
            index=ours.index[row],
            label=ours.label[row],
            file=ours.file[row] if ours.file else None,
            class_name=ours.class_name[row] if ours.class_name else None,
            baseline_loss=before[row],
            candidate_loss=ours.robust_loss[row],
            newly_fooled=ours.robust_error[row] > 0.5 >= max(run.per_example.robust_error[row] for run in runs),
        )
        for row in np.argsort(-rises, kind="stable")[:WORSENED_EXAMPLES]
        if rises[row] > 0
    ]
