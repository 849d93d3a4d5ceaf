"""A study in words, in tables and as CSV."""

import csv
import io
from collections.abc import Iterator

from flatness.reports.wording import TITLES, Table, number, with_interval
from flatness.schema.figures import Estimate, figures_of
from flatness.schema.studies import StudiedCheckpoint, StudyResult


def study_tables(study: StudyResult) -> Iterator[Table]:
    figures = ("robust_error", "robust_loss", *figures_of("flatness"))
    rows = []
    for entry in study.checkpoints:
        cells = [number(f, getattr(getattr(entry.test, f, None), "value", None)) for f in figures]
        note = entry.error.code if entry.error else "best" * (entry.name == study.best)
        rows.append((entry.name, *cells, number("", entry.robust_loss_gap), note))
    yield Table("On test examples", ("Checkpoint", *(TITLES[f] for f in figures), "Gap", ""), rows)
    if study.correlations:
        pairs = [
            (
                f"{TITLES[c.measure]} ({c.measured_on})",
                TITLES[c.against],
                *(_coefficient(e) for e in (c.pearson, c.spearman)),
            )
            for c in study.correlations
        ]
        yield Table("Correlations across checkpoints", ("Measure", "Against", "Pearson", "Spearman"), pairs)
    if study.by_label:
        groups = [
            (f"{g.label} = {g.value}", str(g.checkpoints), *(with_interval(f, getattr(g, f)) for f in figures[1:]))
            for g in study.by_label
        ]
        yield Table("By hyper-parameter", ("Label", "Checkpoints", *(TITLES[f] for f in figures[1:])), groups)


def study_sentence(study: StudyResult) -> str:
    if study.best is None:
        return "No checkpoint has been measured."
    examples = "test examples"
    if study.best_chosen_on == "held_out":
        examples = f"held-out examples, of {sum(bool(entry.held_out) for entry in study.checkpoints)} contenders"
    chosen = f"Stop early at {study.best}: it has the lowest robust loss on {examples}."
    overfitting = with_interval("robust_loss", study.last_minus_best)
    return (
        chosen
        if study.last == study.best
        else f"{chosen} Last ({study.last}) minus best, on test examples: {overfitting}."
    )


def _coefficient(estimate: Estimate) -> str:
    return f"{estimate.value:.2f} ({estimate.low:.2f} to {estimate.high:.2f})"


def study_csv(study: StudyResult) -> str:
    rows = [_row(entry, entry.name == study.best) for entry in study.checkpoints]
    file = io.StringIO()
    writer = csv.DictWriter(file, list(dict.fromkeys(["name", *(column for row in rows for column in row)])))
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return file.getvalue()


def _row(entry: StudiedCheckpoint, is_best: bool) -> dict[str, object]:
    row: dict[str, object] = {"name": entry.name, **{f"label_{key}": value for key, value in entry.labels.items()}}
    estimates = {
        f"{part}_{figure}": getattr(getattr(entry, part), figure, None)
        for part in ("test", "train", "held_out")
        for figure in dict.fromkeys(("clean_loss", *figures_of("error", "loss", "flatness")))
    }
    for column, estimate in (estimates | {"robust_loss_gap": entry.robust_loss_gap_interval}).items():
        if estimate:
            row |= {column: estimate.value, f"{column}_low": estimate.low, f"{column}_high": estimate.high}
    return row | {"best": is_best, "error": entry.error.code if entry.error else ""}


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
