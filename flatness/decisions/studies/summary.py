"""What a study's measurements say together."""

from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np

from flatness.decisions.studies.correlations import correlation
from flatness.schema.figures import FIGURES, Estimate, figures_of
from flatness.schema.results import Result
from flatness.schema.studies import CORRELATED, Correlation, LabelGroup, StudiedCheckpoint, StudyResult
from flatness.statistics import Mean

CLOCKS = ("epoch", "step", "iteration")  # labels that say how far training has got; the others tell runs apart


def summarise(
    checkpoints: Sequence[StudiedCheckpoint], test_losses: Callable[[str], list[float]], *, has_ended: bool = True
) -> StudyResult:
    """`test_losses` gives the per-example robust losses of the checkpoint with that name."""
    entries = [_with_gap(checkpoint) for checkpoint in checkpoints]
    if clock := clock_of([entry for entry in entries if not entry.error]):
        entries.sort(key=lambda entry: at if isinstance(at := entry.labels.get(clock), int | float) else np.inf)
    measured = [entry for entry in entries if entry.test and not entry.error]
    # Until the end, a contender may still lack its held-out result.
    has_held_out = has_ended and any(entry.held_out for entry in measured)
    losses = {
        entry.name: result.robust_loss.value
        for entry in measured
        if (result := entry.held_out if has_held_out else entry.test)
    }
    best = next((entry for entry in measured if losses.get(entry.name) == min(losses.values(), default=-1)), None)
    last = [entry for entry in measured if run_of(entry) == run_of(best)][-1] if best else None
    return StudyResult(
        checkpoints=entries,
        best=best.name if best else None,
        best_chosen_on="held_out" if has_held_out else "test",
        last=last.name if last else None,
        last_minus_best=(
            Mean.of(np.subtract(test_losses(last.name), test_losses(best.name))).estimate() if best and last else None
        ),
        correlations=list(_correlations(measured)),
        by_label=list(_by_label(measured)),
    )


def clock_of(entries: Sequence[StudiedCheckpoint]) -> str | None:
    """The label that orders every checkpoint in time, if one does."""
    numbered = (key for key in CLOCKS if all(isinstance(entry.labels.get(key), int | float) for entry in entries))
    return next(numbered, None)


def run_of(entry: StudiedCheckpoint) -> str:
    return (
        ", ".join(f"{key}={value}" for key, value in sorted(entry.labels.items()) if key not in CLOCKS) or "unlabelled"
    )


def flatness_of(result: Result | None, measure: str) -> Estimate | None:
    if measure not in FIGURES:
        return getattr(result and result.clean_flatness, measure.split("_")[1], None)
    return getattr(result, measure, None)


def _with_gap(entry: StudiedCheckpoint) -> StudiedCheckpoint:
    if not (entry.test and entry.train):
        return entry
    train = entry.train.robust_loss
    gap = _sum([entry.test.robust_loss, Estimate(value=-train.value, low=-train.high, high=-train.low)])
    return entry.model_copy(update={"robust_loss_gap": gap.value, "robust_loss_gap_interval": gap})


def _sum(terms: Sequence[Estimate]) -> Estimate:
    """Of independent estimates: the two sides of their intervals add in quadrature."""
    value = sum(term.value for term in terms)
    below, above = np.linalg.norm([(term.value - term.low, term.high - term.value) for term in terms], axis=0)
    return Estimate(value=value, low=value - below, high=value + above)


def _correlations(entries: Sequence[StudiedCheckpoint]) -> Iterator[Correlation]:
    choices: Any = product(CORRELATED, ("test", "train"), ("robust_loss_gap", "robust_loss"))
    for measure, part, against in choices:
        pairs = [
            (flatness.value, entry.robust_loss_gap if against == "robust_loss_gap" else entry.test.robust_loss.value)
            for entry in entries
            if entry.test and (flatness := flatness_of(getattr(entry, part), measure))
        ]
        columns = np.array([pair for pair in pairs if pair[1] is not None]).reshape(-1, 2).T
        pearson, spearman = correlation(*columns), correlation(*columns, of_ranks=True)
        if pearson and spearman:
            yield Correlation(
                measure=measure,
                measured_on=part,
                against=against,
                pearson=pearson,
                spearman=spearman,
                checkpoints=columns.shape[1],
            )


def _by_label(entries: Sequence[StudiedCheckpoint]) -> Iterator[LabelGroup]:
    for label in sorted({key for entry in entries for key in entry.labels} - {*CLOCKS}):
        values = {entry.labels[label] for entry in entries if label in entry.labels}
        for value in sorted(values, key=lambda value: (isinstance(value, str), value)) if len(values) > 1 else ():
            results = [entry.test for entry in entries if entry.labels.get(label) == value]
            means = {
                figure: _mean([getattr(result, figure) for result in results])
                for figure in ("robust_loss", *figures_of("flatness"))
            }
            yield LabelGroup(label=label, value=value, checkpoints=len(results), **means)


def _mean(estimates: Sequence[Estimate | None]) -> Any:
    """They share their examples and draws, so their errors do not average out."""
    rows = [(each.value, each.low, each.high) for each in estimates if each]
    return Estimate(**dict(zip(("value", "low", "high"), np.mean(rows, 0), strict=True))) if rows else None
