"""A check's outcome in words and tables."""

from collections.abc import Iterator, Sequence

from flatness.reports.wording import TITLES, Table, conditions, interval, number
from flatness.schema.checks import BY_CLASS, Comparison, Finding, Sides
from flatness.schema.figures import FIGURES


def finding_name(finding: Finding) -> str:
    if finding.figure in BY_CLASS:
        return f"{TITLES[BY_CLASS[finding.figure]]} of class {finding.class_name or finding.label}"
    return TITLES[finding.figure] + (" (limit)" if finding.against == "limit" else "")


def findings_table(comparison: Comparison) -> Table:
    look = "early look" if comparison.ended_early else f"look {comparison.looks}"
    return _table(f"{conditions(comparison.candidate.settings)}, {look}", comparison.findings)


def worsened_table(comparison: Comparison) -> Table:
    rows = [
        (
            e.file or str(e.index),
            e.class_name or str(e.label),
            number("", e.baseline_loss),
            number("", e.candidate_loss),
            "yes" * e.newly_fooled,
        )
        for e in comparison.worsened
    ]
    columns = ("Example", "Class", "Baseline", "Candidate", "Newly fooled")
    return Table("Examples whose robust loss rose most", columns, [*rows])


def baseline_text(sides: Sides) -> str:
    """Such as `main (best.pt; commit=4e1f)`."""
    runs = ", ".join(run.name or run.checkpoint[:12] for run in sides.baseline_runs)
    labels = ", ".join(f"{key}={value}" for key, value in sides.baseline_labels.items())
    return f"{sides.baseline_name} ({'; '.join(filter(None, (runs, labels)))})" if sides.baseline_name else runs


def sides_sentence(sides: Sides) -> str:
    return f"{sides.checkpoint_name or 'The model'} against {baseline_text(sides) or 'the limits of the policy'}."


def verdict_sentence(comparison: Comparison) -> str:
    failing = [each for each in comparison.findings if each.verdict == comparison.verdict]
    if comparison.verdict == "passed":
        return "Passed: every figure is within what the policy allows."
    if comparison.verdict == "undecided":
        # More examples make another worst case, so they cannot settle a limit on it.
        is_fixed = all(each.against == "limit" and FIGURES[each.figure].depends_on_size for each in failing)
        wider = "a wider tolerance" if any(each.against == "baseline" for each in failing) else "a higher limit"
        names = ", ".join(map(_lowered, failing))
        advice = "The figure is too near its limit." if is_fixed else f"Give more examples, or {wider}."
        return f"Undecided: the examples cannot tell whether the policy holds for {names}. {advice}"
    risen = [_lowered(each) for each in failing if each.against == "baseline" and each.label is None]
    causes = [f"{', '.join(risen)} rose by more than the policy allows"] if risen else []
    causes += [f"{TITLES[each.figure].lower()} is above its limit" for each in failing if each.against == "limit"]
    causes += [_collapse(each) for each in failing if each.label is not None][:3]
    early = f" The check ended early, on {comparison.examples} examples, and measured only errors and losses."
    return f"Regressed: {'; '.join(causes)}.{early * comparison.ended_early}"


def explanations(comparison: Comparison) -> Iterator[str]:
    """What a reader needs, besides the verdict, to act on it."""
    if comparison.doubt:
        yield f"Unlike the baseline, the candidate fails a probe. {comparison.doubt}"
    if comparison.candidate.saturated:
        yield "The model is saturated: the attack breaks nearly every example, so only its errors mean anything."
    if scale := comparison.temperature:
        opening = f"The candidate's logits are {scale.ratio:.3g} times the baseline's."
        left = ", ".join(
            f"{_lowered(each)} by {number(each.figure, each.value, change=True)}" for each in scale.findings
        )
        if comparison.policy.ignore_temperature:
            yield f"{opening} The policy ignores that, so its losses and flatness are those at the baseline's scale."
        elif scale.explains:
            yield (
                f"{opening} One temperature explains the change: divided by it, they change {left}. "
                "If only predictions matter to you, set `ignore_temperature = true` in the policy."
            )
        else:
            yield f"{opening} That does not explain the change: divided by it, they still change {left}."
    if (runs := len(comparison.baseline_runs)) > 1:
        yield f"The baseline is the mean of {runs} runs. What is allowed is at least what their spread predicts."
    if wide := [_lowered(each) for each in comparison.findings if each.runs_disagree]:
        yield f"The runs differ too much in {', '.join(wide)} for all of that to be allowed. Are they of one recipe?"
    for each in comparison.findings:
        if each.against == "limit" and FIGURES[each.figure].depends_on_size and comparison.looks > 1:
            yield f"{TITLES[each.figure]} falls as the sample grows, so its limit was judged at the first look."


def _table(title: str, findings: Sequence[Finding]) -> Table:
    rows = []
    for finding in findings:
        figure, change = finding.figure, finding.against == "baseline"
        rows.append(
            {
                "Figure": finding_name(finding),
                "Baseline": number(figure, finding.baseline),
                "Candidate": number(figure, finding.candidate),
                "Change": number(figure, finding.value if change else None, change=True),
                "Interval": interval(figure, finding, change=change),
                "Allowed": number(figure, finding.allowed, change=change),
                "Verdict": finding.verdict,
            }
        )
    has_baseline = any(each.against == "baseline" for each in findings)
    columns = tuple(name for name in rows[0] if has_baseline or name not in ("Baseline", "Change"))
    return Table(title, columns, [tuple(row[name] for name in columns) for row in rows])


def _lowered(finding: Finding) -> str:
    name = finding_name(finding)
    return name[0].lower() + name[1:]


def _collapse(finding: Finding) -> str:
    recall = "robust recall" if BY_CLASS[finding.figure] == "robust_error" else "recall"
    before, after = 1 - (finding.baseline or 0), 1 - finding.candidate
    return f"the {recall} of class {finding.class_name or finding.label} fell from {before:.0%} to {after:.0%}"
