"""A ranking: a panel for each figure, with a row for each model."""

from matplotlib.figure import Figure

from flatness.reports.plots.layout import panels
from flatness.reports.plots.marks import named_whiskers
from flatness.reports.rankings import measured_figures
from flatness.reports.wording import conditions
from flatness.schema.rankings import Ranking


def draw_ranking(figure: Figure, ranking: Ranking) -> list[str]:
    models = [(model, model.result) for model in ranking.models if model.result]
    if not models:
        return ["No model has been measured."]
    figures, saturated = measured_figures(ranking), [model.name for model, result in models if result.saturated]
    for axes, name in zip(panels(figure, len(figures)), figures, strict=True):
        estimates = {model.name: getattr(result, name) if name in model.ranks else None for model, result in models}
        named_whiskers(axes, estimates, name, saturated)
    failed = len(ranking.models) - len(models)
    return [
        conditions(models[0][1].settings),
        "Saturated: the attack breaks nearly every example, so only its clean figures are ranked." * bool(saturated),
        f"Models that failed are left out ({failed})." * bool(failed),
    ]
