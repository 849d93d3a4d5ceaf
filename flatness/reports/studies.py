"""A study as CSV: one row per checkpoint."""

import csv
import io

from flatness.schema.figures import figures_of
from flatness.schema.studies import StudiedCheckpoint, StudyResult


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
