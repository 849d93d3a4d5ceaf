"""What a study's measurements say together."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache
from math import inf
from typing import Literal

import numpy as np

from flatness.decisions.studies.correlations import correlations
from flatness.decisions.studies.methods import by_label, methods_of
from flatness.decisions.studies.parts import contenders
from flatness.decisions.studies.runs import Place, arrange, grouped
from flatness.schema.figures import Estimate
from flatness.schema.studies import StudiedCheckpoint, StudiedRun, StudyResult
from flatness.statistics import Mean

# The robust loss of each test example, for the checkpoint of that name. A result from elsewhere may have none.
TestLosses = Callable[[str], Sequence[float] | None]
Choice = tuple[StudiedCheckpoint | None, Literal["held_out", "test"]]


def summarise(checkpoints: Sequence[StudiedCheckpoint], test_losses: TestLosses, *, final: bool = True) -> StudyResult:
    """`checkpoints` have the labels that were given. Those in their names are added here."""
    places, test_losses = arrange({entry.name: entry.labels for entry in checkpoints}), cache(test_losses)
    placed = [_completed(entry, places[entry.name]) for entry in checkpoints]
    placed.sort(key=lambda entry: places[entry.name].position or (inf, inf))
    best, chosen_on = overall = _choice(placed, test_losses, final)
    runs = [
        _run(own, overall if best and best.run == name else _choice(own, test_losses, final), places, test_losses)
        for name, own in grouped((e for e in placed if e.test and not e.error), lambda entry: entry.run).items()
    ]
    leading = next((run for run in runs if best and run.name == best.run), None)
    entries = {entry.name: entry for entry in placed}
    methods, contrasts = methods_of(runs, entries)
    return StudyResult(
        checkpoints=placed,
        final=final,
        best=best.name if best else None,
        best_chosen_on=chosen_on,
        last=leading.last if leading else None,
        last_minus_best=leading.last_minus_best if leading else None,
        runs=runs,
        methods=methods,
        contrasts=contrasts,
        correlations=list(correlations(placed)),
        by_label=list(by_label(runs, entries)),
    )


def due_for_held_out(checkpoints: Sequence[StudiedCheckpoint], test_losses: TestLosses) -> list[str]:
    """Those that could be the best of the study, or of their run, and have no held-out result yet."""
    places, test_losses = arrange({entry.name: entry.labels for entry in checkpoints}), cache(test_losses)
    ranked = [entry for entry in checkpoints if entry.is_ranked]
    groups = (ranked, *grouped(ranked, lambda entry: places[entry.name].run).values())
    close = {name for group in groups for name in _contenders(group, test_losses)}
    return [entry.name for entry in ranked if entry.name in close and not entry.held_out]


def _contenders(entries: Iterable[StudiedCheckpoint], test_losses: TestLosses) -> list[str]:
    return contenders({entry.name: losses for entry in entries if (losses := test_losses(entry.name))})


def _choice(entries: Sequence[StudiedCheckpoint], test_losses: TestLosses, final: bool) -> Choice:
    ranked = [entry for entry in entries if entry.is_ranked]
    lowest = min(ranked, key=lambda entry: _loss(entry).value, default=None)
    # Until the end, a contender may still lack its held-out result.
    if final and lowest and lowest.held_out:
        close = _contenders((entry for entry in ranked if entry.held_out), test_losses)
        held_out = [(e.held_out.robust_loss.value, e) for e in ranked if e.held_out and e.name in close]
        if held_out:
            return min(held_out, key=lambda pair: pair[0])[1], "held_out"
    return lowest, "test"


def _run(
    entries: Sequence[StudiedCheckpoint], choice: Choice, places: Mapping[str, Place], test_losses: TestLosses
) -> StudiedRun:
    """`entries` are in order."""
    best, chosen_on = choice
    last = next((entry for entry in reversed(entries) if places[entry.name].position), None)
    overfitting = None
    if best and last and last.is_ranked:
        if (ours := test_losses(last.name)) and (theirs := test_losses(best.name)):
            overfitting = Mean.of(np.subtract(ours, theirs)).estimate()
        else:
            overfitting = Estimate(value=0, low=0, high=0) if last is best else _unpaired(_loss(last), _loss(best))
    return StudiedRun(
        name=entries[0].run,
        method=entries[0].method,
        checkpoints=[entry.name for entry in entries],
        best=best.name if best else None,
        best_chosen_on=chosen_on,
        last=last.name if last else None,
        last_minus_best=overfitting,
    )


def _completed(entry: StudiedCheckpoint, place: Place) -> StudiedCheckpoint:
    fields: dict[str, object] = {"labels": place.labels, "run": place.run, "method": place.method}
    if entry.test and entry.train:
        gap = _unpaired(entry.test.robust_loss, entry.train.robust_loss)
        fields |= {"robust_loss_gap": gap.value, "robust_loss_gap_interval": gap}
    return entry.model_copy(update=fields)


def _loss(entry: StudiedCheckpoint) -> Estimate:
    assert entry.test
    return entry.test.robust_loss


def _unpaired(first: Estimate, second: Estimate) -> Estimate:
    """The difference of independent estimates: the sides of their intervals add in quadrature."""
    value = first.value - second.value
    sides = (first.value - first.low, first.high - first.value), (second.high - second.value, second.value - second.low)
    below, above = np.linalg.norm(sides, axis=0)
    return Estimate(value=value, low=value - below, high=value + above)
