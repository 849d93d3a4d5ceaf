"""An outcome as a pandas DataFrame, with numbers as numbers."""

from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from flatness.errors import FlatnessError
from flatness.reports.rankings import ranking_row
from flatness.reports.showing import Outcome
from flatness.reports.studies import study_row
from flatness.schema.checks import Comparison
from flatness.schema.figures import FIGURES
from flatness.schema.results import Landscape, PerExample, Result
from flatness.schema.studies import StudyResult

if TYPE_CHECKING:
    from pandas import DataFrame

HESSIAN = ("largest", "smallest", "trace", "convexity")


def frame_of(outcome: Outcome, part: str | None) -> "DataFrame":
    try:
        import pandas
    except ImportError:
        raise FlatnessError("missing_extra", "This needs pandas. Run `pip install pandas`.") from None
    if part is None:
        return pandas.DataFrame(_main_table(outcome))
    tables = {name: value for name, value in outcome if _is_a_table(value)}
    if part not in tables:
        hint = f"It has: {', '.join(tables)}." if tables else "It has only its main one."
        raise FlatnessError("invalid_request", f"This result has no table {part[:50]!r}. {hint}")
    if isinstance(table := tables[part], PerExample):
        # The others have an entry for each draw.
        columns = {name: values for name, values in table if values and not name.endswith(("_by_draw", "_errors"))}
        return pandas.DataFrame(columns)
    frame = pandas.json_normalize([row.model_dump() for row in table], sep="_")
    # A figure that some rows lack has a column of its own name too, which is empty.
    frame = frame.drop(columns=[name for name in frame.columns if f"{name}_value" in frame.columns])
    return frame.rename(columns=lambda name: name.removesuffix("_value"))


def _is_a_table(value: object) -> bool:
    return isinstance(value, PerExample) or (
        isinstance(value, list) and all(isinstance(row, BaseModel) for row in value)
    )


def _main_table(outcome: Outcome) -> Any:
    if isinstance(outcome, Result):
        figures = {name: each for name in FIGURES if (each := getattr(outcome, name))}
        figures |= {f"clean_{case}_flatness": each for case, each in outcome.clean_flatness or ()}
        rows = [{"figure": name, **dict(each)} for name, each in figures.items()]
        if hessian := outcome.hessian:
            rows += [{"figure": f"hessian_{name}", "value": getattr(hessian, name)} for name in HESSIAN]
        return [row | {"saturated": outcome.saturated} for row in rows]
    if isinstance(outcome, Landscape):
        losses = {"robust_loss": outcome.losses, "standard_error": outcome.standard_errors}
        return {"step": outcome.steps, **losses, "clean_loss": outcome.clean_losses}
    if isinstance(outcome, Comparison):
        return [*map(dict, outcome.findings)]
    if isinstance(outcome, StudyResult):
        return [study_row(outcome, entry) for entry in outcome.checkpoints]
    return [*map(ranking_row, outcome.models)]
