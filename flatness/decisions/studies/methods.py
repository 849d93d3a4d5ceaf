"""Means over runs, and their differences. A run counts once, however many checkpoints it has."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import inf

from flatness.decisions.ranking import pairs_of
from flatness.decisions.studies.runs import grouped, settings_of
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
        for minus, method in pairs_of([method.name for method in methods if method.best.robust_loss])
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
    chosen = {at: [entries[name] for run in runs if (name := getattr(run, at))] for at in ("best", "last")}
    return {
        at: {figure: [known.value for entry in own if (known := entry.figure(figure))] for figure in AVERAGED}
        for at, own in chosen.items()
    }


def _means(values: Mapping[str, list[float]], less: Mapping[str, list[float]] | None = None) -> Means:
    return Means(**{figure: over_runs(own, less[figure] if less else None) for figure, own in values.items()})


def _overfitting(runs: Sequence[StudiedRun]) -> list[float]:
    return [run.last_minus_best.value for run in runs if run.last_minus_best]
