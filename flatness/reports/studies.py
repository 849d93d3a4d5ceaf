"""A study in words, in tables and as CSV."""

from collections.abc import Iterator, Sequence

from flatness.reports.rankings import saturation_notes
from flatness.reports.sheets import as_csv, with_bounds
from flatness.reports.wording import TITLES, Table, conditions, number, with_interval
from flatness.schema.figures import Estimate, figures_of
from flatness.schema.studies import Correlation, Means, Outcome, OverRuns, StudiedCheckpoint, StudyResult

BY_METHOD = "By method, with 95% intervals over seeds"
OVERFITTING = "Last minus best"


def study_tables(study: StudyResult) -> Iterator[Table]:
    tests = [entry.test for entry in study.checkpoints if entry.test]
    figures = ["robust_error", "robust_loss", *(f for f in figures_of("flatness") if any(getattr(t, f) for t in tests))]
    rows = []
    for entry in study.checkpoints:
        cells = [number(f, getattr(getattr(entry.test, f, None), "value", None)) for f in figures]
        held_out = entry.held_out.robust_loss.value if entry.held_out else None
        rows.append(
            (entry.name, *cells, *(number("", each) for each in (entry.robust_loss_gap, held_out)), _mark(study, entry))
        )
    title = f"On {conditions(tests[0].settings)}" if tests else "Checkpoints"
    yield Table(title, ("Checkpoint", *(TITLES[f] for f in figures), "Gap", "Held-out loss", "Note"), rows)
    for table in _over_runs(study, figures):
        yield table if study.final else table._replace(title=f"{table.title} (unfinished)")


def _over_runs(study: StudyResult, figures: Sequence[str]) -> Iterator[Table]:
    titles = [TITLES[figure] for figure in figures]
    if len(study.runs) > 1 and any(len(run.checkpoints) > 1 for run in study.runs):
        runs = [(r.name, r.best or "–", r.last or "–", with_interval("", r.last_minus_best)) for r in study.runs]
        yield Table("By run", ("Run", "Best", "Last", OVERFITTING), [*runs])
    if any(len(method.runs) > 1 for method in study.methods):
        columns = ("At", *titles, OVERFITTING)
        methods = [(m.name, *row) for m in study.methods for row in _outcome(m, figures, counts=True)]
        yield Table(BY_METHOD, ("Method", *columns), methods)
        if study.contrasts:
            contrasts = [(c.method, c.minus, *row) for c in study.contrasts for row in _outcome(c, figures)]
            yield Table("Contrasts between methods", ("Method", "Minus", *columns), contrasts)
    if study.by_label:
        groups = [(f"{g.label} = {g.value}", str(g.runs), *_cells(g, figures)) for g in study.by_label]
        yield Table("By hyper-parameter, at each run's best", ("Label", "Runs", *titles), groups)
    if study.correlations:
        pairs = [
            (
                f"{TITLES[c.measure]} ({c.measured_on})",
                TITLES[c.against],
                *(coefficient(c, e) for e in (c.pearson, c.spearman)),
            )
            for c in study.correlations
        ]
        yield Table("Correlations across checkpoints", ("Measure", "Against", "Pearson", "Spearman"), pairs)


def _outcome(outcome: Outcome, figures: Sequence[str], *, counts: bool = False) -> Iterator[tuple[str, ...]]:
    """A row for the runs' best checkpoints, and one for their last."""
    for at, means in (("best", outcome.best), ("last", outcome.last)):
        if means.robust_error:
            overfitting = _mean("", outcome.last_minus_best, change=True) if at == "last" else ""
            cells = _cells(means, figures, change=not counts)
            runs = means.robust_error.runs
            yield (f"{at}, over {runs} run{'s' * (runs > 1)}" if counts else at, *cells, overfitting)


def _cells(means: Means, figures: Sequence[str], *, change: bool = False) -> list[str]:
    return [_mean(figure, getattr(means, figure), change=change) for figure in figures]


def _mean(figure: str, mean: OverRuns | None, *, change: bool = False) -> str:
    if mean is None:
        return "–"
    value, low, high = (number(figure, each, change=change) for each in (mean.value, mean.low, mean.high))
    return f"{value} (one run)" if mean.low is None else f"{value} ({low} to {high})"


def coefficient(correlation: Correlation, estimate: Estimate) -> str:
    bounds = f"{estimate.low:.2f} to {estimate.high:.2f}" if correlation.runs > 1 else "one run: no interval"
    return f"{estimate.value:.2f} ({bounds})"


def _mark(study: StudyResult, entry: StudiedCheckpoint) -> str:
    if entry.error or entry.is_saturated:
        return "failed" if entry.error else "saturated"
    return ("best" if study.final else "lowest so far") * (entry.name == study.best)


def study_notes(study: StudyResult) -> Iterator[str]:
    """Why some checkpoints are not ranked."""
    for entry in study.checkpoints:
        if entry.error and (study.final or entry.error.code != "cancelled"):
            yield f"{entry.name}: {entry.error.code}: {entry.error.detail}"
    if len(study.runs) > 1 and any(entry.is_saturated for entry in study.checkpoints):
        yield "Where a run of a method is saturated, the method has means and contrasts of its errors alone."
    yield from saturation_notes({entry.name: entry.test for entry in study.checkpoints})


def left_out(study: StudyResult) -> str:
    """How many checkpoints are not ranked, if any."""
    failed, saturated = (
        sum(bool(getattr(each, why)) for each in study.checkpoints) for why in ("error", "is_saturated")
    )
    counts = [f"{count} {why}" for why, count in (("failed", failed), ("saturated", saturated)) if count]
    return f"Of {len(study.checkpoints)} checkpoints, {' and '.join(counts)}." if counts else ""


def study_sentence(study: StudyResult) -> str:
    if study.best is None:
        return (
            "Every measured checkpoint is saturated, so none is best."
            if study.runs
            else "No checkpoint has been measured."
        )
    if not study.final:
        return f"The study is unfinished, so it gives no advice. So far, {study.best} has the lowest robust loss."
    examples = "held-out examples" if study.best_chosen_on == "held_out" else "test examples"
    lowest = f"has the lowest robust loss on {examples}"
    if study.last is None:
        return f"{study.best} {lowest}. Nothing orders its run, so there is no last checkpoint."
    if study.last == study.best:
        return f"{study.best} {lowest}, and is the last of its run."
    chosen = f"Stop early at {study.best}: it {lowest}."
    if study.last_minus_best is None:
        return f"{chosen} The last ({study.last}) is saturated."
    return f"{chosen} Last ({study.last}) minus best, on test examples: {with_interval('', study.last_minus_best)}."


def study_csv(study: StudyResult) -> str:
    """Only the labels' columns depend on the study."""
    labels = sorted({f"label_{key}" for entry in study.checkpoints for key in entry.labels})
    name, *others = study_row(study, StudiedCheckpoint(name=""))
    return as_csv([name, *labels, *others], [study_row(study, entry) for entry in study.checkpoints])


def study_row(study: StudyResult, entry: StudiedCheckpoint) -> dict[str, object]:
    row: dict[str, object] = {"name": entry.name, **{f"label_{key}": value for key, value in entry.labels.items()}}
    for part in ("test", "train", "held_out"):
        for figure in dict.fromkeys(("clean_loss", *figures_of("error", "loss", *["flatness"] * (part != "held_out")))):
            row |= with_bounds(f"{part}_{figure}", getattr(getattr(entry, part), figure, None))
    return {
        **row,
        **with_bounds("robust_loss_gap", entry.robust_loss_gap_interval),
        "best": entry.name == study.best if study.final else None,
        "error": entry.error and entry.error.code,
        "saturated": entry.test and entry.test.saturated,
        "run": entry.run,
        "method": entry.method,
    }
