"""A ranking: a panel for each figure, with a row for each model."""

from matplotlib.figure import Figure

from flatness.reports.plots.marks import named_whiskers, nothing_yet, panels
from flatness.reports.rankings import measured_figures
from flatness.reports.wording import conditions
from flatness.schema.rankings import Ranking


def draw_ranking(figure: Figure, ranking: Ranking) -> None:
    models = [(model, model.result) for model in ranking.models if model.result]
    if not models:
        return nothing_yet(figure, "No model has been measured.")
    figures = measured_figures(ranking)
    for axes, name in zip(panels(figure, len(figures), 2), figures, strict=True):
        estimates = {
            model.name + " (saturated)" * result.saturated: getattr(result, name) if name in model.ranks else None
            for model, result in models
        }
        named_whiskers(axes, estimates, name)
    figure.set_size_inches(11, figure.get_figheight() * min(max(len(models) / 12, 0.6), 6))
    figure.suptitle(conditions(models[0][1].settings))
    if any(result.saturated for _, result in models):
        figure.supxlabel("Saturated: the attack breaks nearly every example, so only its clean figures are ranked.")
    return None
