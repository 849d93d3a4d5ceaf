"""CSV for spreadsheets."""

import csv
import io
from collections.abc import Mapping, Sequence

from flatness.schema.figures import Estimate


def with_bounds(column: str, estimate: Estimate | None) -> dict[str, object]:
    cells = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip((column, f"{column}_low", f"{column}_high"), cells, strict=True))


def as_csv(columns: Sequence[str], rows: Sequence[Mapping[str, object]]) -> str:
    file = io.StringIO()
    writer = csv.DictWriter(file, columns)
    writer.writeheader()
    writer.writerows({column: _inert(cell) for column, cell in row.items()} for row in rows)
    return file.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell
