"""A baseline is one checkpoint, or several runs of one recipe. They are named by file, by upload or by a baseline."""

from collections.abc import Iterable, Sequence
from typing import Any

from flatness.errors import FlatnessError, printable
from flatness.schema.checks import MOST_RUNS, Run
from flatness.schema.service import Baseline
from flatness.schema.settings import AUTO, Settings


def listed(baseline: Any) -> list[Any]:
    """A call's `baseline`, which is nothing, one model or name, or several."""
    return [] if baseline is None else [*baseline] if isinstance(baseline, list | tuple) else [baseline]


def run_of(checkpoint: str, name: str) -> Run:
    return Run(checkpoint=checkpoint, name=printable(name)[-200:] or None)


def distinct(runs: Iterable[Run]) -> list[Run]:
    """The same file twice would pass for runs that agree."""
    firsts: dict[str, Run] = {}
    for run in runs:
        firsts.setdefault(run.checkpoint, run)
    if len(firsts) > MOST_RUNS:
        raise FlatnessError("invalid_request", f"A baseline has at most {MOST_RUNS} runs, and this has {len(firsts)}.")
    return [*firsts.values()]


def sides_of(given: Sequence[Run | Baseline]) -> dict[str, Any]:
    """The baseline's fields of `Sides`. It has a name and labels only where it is one named baseline."""
    named = given[0] if len(given) == 1 and isinstance(given[0], Baseline) else None
    return {
        "baseline_name": named.name if named else None,
        "baseline_labels": named.labels if named else {},
        "baseline_runs": distinct(
            run for each in given for run in (each.runs if isinstance(each, Baseline) else [each])
        ),
    }


def with_kept_threat(asked: Settings, given: Sequence[Run | Baseline], *, has_norm: bool) -> Settings:
    """A check's options. Without an ε, they get the threat of the first baseline that keeps one for their norm."""
    for each in given if asked.epsilon is None else ():
        if isinstance(each, Baseline) and each.epsilon is not None and (each.norm == asked.norm or not has_norm):
            return asked.changed(norm=each.norm, epsilon=each.epsilon, auto_epsilon=False)
    return asked


def awaits_epsilon(baseline: Baseline, checked: Sequence[Run], norm: str) -> bool:
    """Whether `baseline` is to keep the ε that a check has just found on the runs `checked`."""
    return (baseline.epsilon, baseline.norm, baseline.runs) == (AUTO, norm, [*checked])
