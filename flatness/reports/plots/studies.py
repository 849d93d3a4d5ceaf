"""A study: each method through training, flatness against robust loss and the gap, and by hyper-parameter."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flatness.decisions.studies.methods import over_runs
from flatness.decisions.studies.runs import clock_of, grouped
from flatness.reports.plots.layout import panels
from flatness.reports.plots.marks import Bounded, band, keyed, named_whiskers, titled
from flatness.reports.plots.text import NAME_EMS, elided, shortened
from flatness.reports.studies import coefficient, study_sentence
from flatness.reports.wording import TITLES, conditions
from flatness.schema.figures import FIGURES, MEASURES, figures_of
from flatness.schema.studies import Correlation, Method, StudiedCheckpoint, StudyResult

MOST_CURVES, MOST_ROWS, MOST_LABELS = 10, 20, 6
MARKERS = "os^Dv<>PX*"  # one for each curve


def draw_study(figure: Figure, study: StudyResult) -> list[str]:
    ranked = [entry for entry in study.checkpoints if entry.is_ranked]
    if not ranked:
        return [study_sentence(study)]
    clock = clock_of(entry.labels for entry in ranked)
    if not any(len(run.checkpoints) > 1 and run.last for run in study.runs):
        clock = None
    drawings = list(_drawings(study, ranked, clock))
    columns = 2 if len(_against(study)) > 1 else 3  # so that each of the two has a row
    for axes, draw in zip(panels(figure, len(drawings), columns), drawings, strict=True):
        draw(axes)
    return [*_captions(study, MOST_CURVES if clock else MOST_ROWS)]


def _captions(study: StudyResult, most: int) -> Iterator[str]:
    yield next(conditions(entry.test.settings) for entry in study.checkpoints if entry.test)
    if not study.final:
        yield "The study is unfinished."
    if any(len(method.runs) > 1 for method in study.methods):
        yield "Means with 95% intervals over seeds, or for a method with one run over examples."
    if len(study.methods) > most:
        yield f"These are the best {most} of {len(study.methods)} methods."
    if count := sum(bool(entry.error) for entry in study.checkpoints):
        yield f"Checkpoints that failed are left out ({count})."
    if count := sum(entry.is_saturated for entry in study.checkpoints):
        yield f"Saturated checkpoints are left out ({count}): their losses show only how large the logits are."


def _drawings(
    study: StudyResult, ranked: list[StudiedCheckpoint], clock: str | None
) -> Iterator[Callable[[Axes], None]]:
    asked = [figure for figure in MEASURES if figure in FIGURES and ranked[0].figure(figure)]
    flatness = [figure for figure in figures_of("flatness") if figure in asked]
    has_gap = any(entry.figure("robust_loss_gap") for entry in ranked)
    for figure in dict.fromkeys(("robust_loss", "robust_loss_gap" if has_gap else "robust_error", *asked)):
        yield partial(_through_training, study, clock, figure) if clock else partial(_at_best, study, figure)
    for against in _against(study):
        for each in study.correlations:
            if (each.measured_on, each.against) == ("test", against):
                yield partial(_correlation, study, each, _styles(study, clock))
    for label in [*{group.label: None for group in study.by_label if group.label != "method"}][:MOST_LABELS]:
        yield partial(_by_label, study, label, (*flatness, "robust_loss")[0])


def _against(study: StudyResult) -> list[str]:
    """What flatness is drawn against. Within one run, robust loss falls and rises again, so only the gap is."""
    known = [name for name in ("robust_loss", "robust_loss_gap") if any(c.against == name for c in study.correlations)]
    return known if len(study.runs) > 1 else known[-1:]


def _styles(study: StudyResult, clock: str | None) -> dict[str, dict[str, Any]]:
    """By method. Too many for that have none, unless they are curves, of which only the best are drawn."""
    methods = study.methods if clock or len(study.methods) <= MOST_CURVES else []
    names = sorted(each.name for each in methods[:MOST_CURVES])  # so that studies of the same methods look alike
    return {name: {"color": f"C{number}", "marker": MARKERS[number]} for number, name in enumerate(names)}


def _through_training(study: StudyResult, clock: str, figure: str, axes: Axes) -> None:
    timed = {e.name: (e, at) for e in study.checkpoints if isinstance(at := e.labels.get(clock), int | float)}
    is_alone, names = len(study.methods) == 1, shortened(method.name for method in study.methods[:MOST_CURVES])
    styles = _styles(study, clock)
    for method in study.methods[:MOST_CURVES]:
        own = sorted((pair for pair in timed.values() if pair[0].method == method.name), key=lambda pair: pair[1])
        moments = grouped(own, lambda pair: pair[1])
        for part in ("test", "train") if is_alone and figure != "robust_loss_gap" else ("test",):
            means = [_mean(method, [entry for entry, _ in pairs], figure, part) for pairs in moments.values()]
            style = {"color": "C1", "linestyle": "--"} if part == "train" else styles[method.name]
            band(axes, [*moments], means, part if is_alone else names[method.name], **style)
    if saturated := [at for entry, at in timed.values() if entry.is_saturated]:
        top = [0.97] * len(saturated)
        axes.plot(saturated, top, "x", color="grey", transform=axes.get_xaxis_transform(), label=" saturated")
    if study.final and len(study.runs) == 1 and study.best in timed and study.best != study.last:
        axes.axvline(timed[study.best][1], color="grey", linestyle=":", label=" early stop")
    titled(axes, figure)
    axes.set_xlabel(elided(clock, NAME_EMS))


def _mean(method: Method, entries: Sequence[StudiedCheckpoint], figure: str, part: str = "test") -> Bounded | None:
    """Over runs. A method with one run has that run's interval, over examples."""
    by_run = [*{entry.run: known for entry in entries if (known := entry.figure(figure, part))}.values()]
    return by_run[0] if by_run and len(method.runs) == 1 else over_runs([each.value for each in by_run])


def _at_best(study: StudyResult, figure: str, axes: Axes) -> None:
    best = {run.best for run in study.runs}
    entries = grouped((entry for entry in study.checkpoints if entry.name in best), lambda entry: entry.method)
    means = {method.name: _mean(method, entries.get(method.name, ()), figure) for method in study.methods[:MOST_ROWS]}
    named_whiskers(axes, means, figure, means.keys() - entries.keys(), _styles(study, None))


def _correlation(study: StudyResult, correlation: Correlation, styles: dict[str, dict[str, Any]], axes: Axes) -> None:
    names = shortened(styles) if len(styles) > 1 else {}
    points = [
        (entry.method, flatness, other)
        for entry in study.checkpoints
        if (flatness := entry.figure(correlation.measure)) and (other := entry.figure(correlation.against))
    ]
    by_method = grouped(points, lambda point: point[0])
    for method in (each.name for each in study.methods if each.name in by_method):
        _, across, up = zip(*by_method[method], strict=True)
        style = styles.get(method, {"color": "grey" if styles else "C0", "marker": "o"})
        x, y = [each.value for each in across], [each.value for each in up]
        axes.plot(x, y, linestyle="", label=keyed(names.get(method, "")), **style)
        if len(points) <= MOST_ROWS:  # more bars would hide the points
            for draw, places, estimates in ((axes.hlines, y, across), (axes.vlines, x, up)):
                draw(places, [e.low for e in estimates], [e.high for e in estimates], style["color"], alpha=0.3)
    title = f"Pearson {coefficient(correlation, correlation.pearson)}"
    axes.set(title=title, xlabel=TITLES[correlation.measure], ylabel=TITLES[correlation.against])


def _by_label(study: StudyResult, label: str, figure: str, axes: Axes) -> None:
    groups = [group for group in study.by_label if group.label == label][:MOST_ROWS]
    named_whiskers(axes, {str(group.value): getattr(group, figure) for group in groups}, figure)
    axes.set_title(f"{TITLES[figure]} by {elided(label, NAME_EMS)}")
