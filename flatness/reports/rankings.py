"""A ranking of models in words, in tables and as CSV."""

from collections.abc import Iterator, Mapping

from flatness.decisions.saturation import saturation
from flatness.reports.sheets import as_csv, with_bounds
from flatness.reports.wording import TITLES, Table, conditions, interval, number, with_interval
from flatness.schema.figures import Estimate, figures_of
from flatness.schema.rankings import PAIRED, RankedModel, Ranking
from flatness.schema.results import Result

SHOWN = (*PAIRED, *figures_of("flatness"))


def measured_figures(ranking: Ranking) -> list[str]:
    return [figure for figure in SHOWN if any(getattr(model.result, figure, None) for model in ranking.models)]


def ranking_tables(ranking: Ranking) -> Iterator[Table]:
    figures = [figure for figure in measured_figures(ranking) if figure != "clean_loss"]
    rows = [
        (_standing(model), model.name, *(with_interval(f, getattr(model.result, f, None)) for f in figures))
        for model in ranking.models
    ]
    title = next((conditions(model.result.settings) for model in ranking.models if model.result), "")
    yield Table(title, ("Rank", "Model", *(TITLES[f] for f in figures)), rows)
    if ranking.differences:
        pairs = [(d.model, d.minus, *(_change(f, getattr(d, f)) for f in PAIRED[:3])) for d in ranking.differences]
        yield Table("Paired differences", ("Model", "Minus", *(TITLES[f] for f in PAIRED[:3])), pairs)


def ranking_notes(ranking: Ranking) -> Iterator[str]:
    yield from (f"{model.name}: {model.error.code}: {model.error.detail}" for model in ranking.models if model.error)
    yield from saturation_notes({model.name: model.result for model in ranking.models})
    if ranking.differences and (first := ranking.differences[0]).robust_error:
        is_clear = first.robust_error.low > 0
        lead = "is clearly ahead of" if is_clear else "cannot be told by these examples from"
        yield f"In robust error, {first.minus} comes first, and {lead} {first.model}."


def saturation_notes(results: Mapping[str, Result | None]) -> Iterator[str]:
    """One for all that are saturated, with the ε that suits the weakest."""
    if saturated := {name: result for name, result in results.items() if result and result.saturated}:
        names = ", ".join([*saturated][:5]) + f" and {len(saturated) - 5} more" * (len(saturated) > 5)
        weakest = min(saturated.values(), key=lambda result: result.usable_epsilon or 1)
        yield f"Saturated, and so not ranked: {names}. {saturation(weakest)}"


def ranking_csv(ranking: Ranking) -> str:
    return as_csv([*ranking_row(RankedModel(name=""))], [*map(ranking_row, ranking.models)])


def ranking_row(model: RankedModel) -> dict[str, object]:
    row: dict[str, object] = {"name": model.name, "rank": model.rank}
    for figure in SHOWN:
        row |= with_bounds(figure, getattr(model.result, figure, None)) | {f"{figure}_rank": model.ranks.get(figure)}
    return row | {
        "epsilon": model.result and model.result.settings.epsilon,
        "saturated": model.result and model.result.saturated,
        "error": model.error and model.error.code,
    }


def _standing(model: RankedModel) -> str:
    return "failed" if model.error else str(model.rank or "saturated")


def _change(figure: str, estimate: Estimate | None) -> str:
    if estimate is None:
        return "–"
    return f"{number(figure, estimate.value, change=True)} ({interval(figure, estimate, change=True)})"
