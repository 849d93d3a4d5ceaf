"""Means over runs, and their differences. A run counts once, however many checkpoints it has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf

from flatness.decisions.ranking import pairs_of
from flatness.decisions.studies.runs import grouped, settings_of
from flatness.schema.figures import figures_of
from flatness.schema.studies import (
    AVERAGED,
    Contrast,
    LabelGroup,
    Means,
    Method,
    OverRuns,
    StudiedCheckpoint,
    StudiedRun,
)
from flatness.statistics import Mean

Entries = Mapping[str, StudiedCheckpoint]


def over_runs(values: Sequence[float], less: Sequence[float] | None = None) -> OverRuns | None:
    """The mean with Student's interval, or with `less` the difference of two means with Welch's."""
    sides = [values] if less is None else [values, less]
    if not all(sides):
        return None
    value = sum(values) / len(values) - (sum(less) / len(less) if less else 0)
    if min(map(len, sides)) < 2:
        return OverRuns(value=value, runs=sum(map(len, sides)))
    # A few runs say nothing of skewness.
    first, *other = (replace(Mean.of(side), value=value, skewness=0) for side in sides)
    return OverRuns(**dict((first.widened(*other) if other else first).estimate()), runs=sum(map(len, sides)))


def methods_of(runs: Sequence[StudiedRun], entries: Entries) -> tuple[list[Method], list[Contrast]]:
    """The lowest mean robust loss comes first."""
    groups = grouped(runs, lambda run: run.method)
    values = {name: _values(own, entries) for name, own in groups.items()}
    methods = [
        Method(
            name=name,
            runs=[run.name for run in groups[name]],
            best=_means(own["best"]),
            last=_means(own["last"]),
            last_minus_best=over_runs(_overfitting(groups[name])),
        )
        for name, own in values.items()
    ]
    methods.sort(key=lambda method: method.best.robust_loss.value if method.best.robust_loss else inf)
    contrasts = [
        Contrast(
            method=method,
            minus=minus,
            best=_means(values[method]["best"], values[minus]["best"]),
            last=_means(values[method]["last"], values[minus]["last"]),
            last_minus_best=over_runs(_overfitting(groups[method]), _overfitting(groups[minus])),
        )
        for minus, method in pairs_of([method.name for method in methods])
    ]
    return methods, contrasts


def by_label(runs: Sequence[StudiedRun], entries: Entries) -> Iterator[LabelGroup]:
    settings = [(run, settings_of(entries[run.best].labels)) for run in runs if run.best]
    sizes = grouped((entry for entry in entries.values() if entry.is_ranked), lambda entry: entry.run)
    for label in sorted({key for _, own in settings for key in own}):
        values = {own[label] for _, own in settings if label in own}
        for value in sorted(values, key=lambda value: (isinstance(value, str), value)) if len(values) > 1 else ():
            alike = [run for run, own in settings if own.get(label) == value]
            checkpoints, means = sum(len(sizes[run.name]) for run in alike), _means(_values(alike, entries)["best"])
            yield LabelGroup(label=label, value=value, checkpoints=checkpoints, runs=len(alike), **dict(means))


def _values(runs: Sequence[StudiedRun], entries: Entries) -> dict[str, dict[str, list[float]]]:
    """Each figure of the runs' best checkpoints, and of their last."""
    lasts = [entries[run.last] for run in runs if run.last]
    # A run that is saturated throughout has no best, and its last stands in.
    bests = [entries[run.best or run.last or run.checkpoints[-1]] for run in runs]
    return {
        at: {figure: _figures(own, figure) for figure in AVERAGED} for at, own in (("best", bests), ("last", lasts))
    }


def _figures(entries: Sequence[StudiedCheckpoint], figure: str) -> list[float]:
    """A saturated checkpoint has only errors. A mean without it would flatter a method whose runs collapse."""
    if figure in figures_of("error"):
        return [getattr(entry.test, figure).value for entry in entries]
    known = [each.value for entry in entries if (each := entry.figure(figure))]
    return known if len(known) == len(entries) else []


def _means(values: Mapping[str, list[float]], less: Mapping[str, list[float]] | None = None) -> Means:
    means = {figure: over_runs(own, less[figure] if less else None) for figure, own in values.items()}
    for figure in figures_of("error", "loss") if not less else ():
        if (mean := means[figure]) and mean.low is not None and mean.high is not None:
            mean.low, mean.high = max(mean.low, 0), min(mean.high, 1 if figure in figures_of("error") else inf)
    return Means(**means)


def _overfitting(runs: Sequence[StudiedRun]) -> list[float]:
    known = [run.last_minus_best.value for run in runs if run.last_minus_best]
    return known if len(known) == sum(run.last is not None for run in runs) else []
