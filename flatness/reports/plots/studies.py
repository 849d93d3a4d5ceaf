"""A study: curves through training, flatness against the gap, and flatness by hyper-parameter."""

from collections.abc import Callable, Iterator
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flatness.decisions.studies.summary import clock_of, flatness_of, run_of
from flatness.reports.plots.marks import band, legend, nothing_yet, panels, rows_named, titled, whiskers
from flatness.reports.wording import TITLES
from flatness.schema.figures import FIGURES, MEASURES, figures_of
from flatness.schema.studies import Correlation, StudiedCheckpoint, StudyResult


def draw_study(figure: Figure, study: StudyResult) -> None:
    measured = [entry for entry in study.checkpoints if entry.test]
    if not measured:
        return nothing_yet(figure, "No checkpoint has been measured.")
    drawings = list(_drawings(study, measured))
    for axes, draw in zip(panels(figure, len(drawings)), drawings, strict=True):
        draw(axes)
    return None


def _drawings(study: StudyResult, measured: list[StudiedCheckpoint]) -> Iterator[Callable[[Axes], None]]:
    asked = [figure for figure in MEASURES if figure in FIGURES and getattr(measured[0].test, figure)]
    flatness = [figure for figure in figures_of("flatness") if figure in asked]
    has_gap = any(entry.robust_loss_gap_interval for entry in measured)
    for figure in dict.fromkeys(("robust_loss", "robust_loss_gap" if has_gap else "robust_error", *asked)):
        yield partial(_through_training, study, measured, figure)
    against = "robust_loss_gap" if has_gap else "robust_loss"
    for each in study.correlations:
        if (each.measured_on, each.against) == ("test", against):
            yield partial(_correlation, measured, each)
    for label in {group.label: None for group in study.by_label}:
        yield partial(_by_label, study, label, (*flatness, "robust_loss")[0])


def _through_training(study: StudyResult, measured: list[StudiedCheckpoint], figure: str, axes: Axes) -> None:
    clock = clock_of(measured)
    place = {entry.name: entry.labels[clock] if clock else number for number, entry in enumerate(measured)}
    runs = list(dict.fromkeys(map(run_of, measured)))
    for number, run in enumerate(runs if clock and len(runs) > 1 else [""]):
        entries = [entry for entry in measured if not run or run_of(entry) == run]
        places = [place[entry.name] for entry in entries]
        if figure == "robust_loss_gap":
            band(axes, places, [entry.robust_loss_gap_interval for entry in entries], run)
            continue
        for part, dashes in (("test", "-"), ("train", "--")):
            estimates = [getattr(getattr(entry, part), figure, None) for entry in entries]
            colour = {"color": f"C{number}"} if run else {}
            band(axes, places, estimates, f"{run} {part}".strip(), linestyle=dashes, **colour)
    if study.best:
        axes.axvline(float(place[study.best]), color="grey", linestyle=":", label=" early stop")
    titled(axes, figure)
    if clock:
        axes.set_xlabel(clock)
    else:
        axes.set_xticks(range(len(measured)), [entry.name[-20:] for entry in measured], rotation=45, ha="right")
    if figure == "robust_loss":
        legend(axes)


def _correlation(measured: list[StudiedCheckpoint], correlation: Correlation, axes: Axes) -> None:
    for entry in measured:
        flatness, other = flatness_of(entry.test, correlation.measure), entry.robust_loss_gap_interval
        if entry.test and correlation.against == "robust_loss":
            other = entry.test.robust_loss
        if flatness and other:
            whiskers(axes, [other.value], [flatness], color="C0")
            axes.vlines(flatness.value, other.low, other.high, color="C0", alpha=0.5)
    pearson = correlation.pearson
    title = f"Pearson {pearson.value:.2f} ({pearson.low:.2f} to {pearson.high:.2f})"
    axes.set(title=title, xlabel=TITLES[correlation.measure], ylabel=TITLES[correlation.against])


def _by_label(study: StudyResult, label: str, figure: str, axes: Axes) -> None:
    groups = [group for group in study.by_label if group.label == label]
    whiskers(axes, range(len(groups)), [getattr(group, figure) for group in groups])
    rows_named(axes, [str(group.value) for group in groups])
    axes.set_title(f"{TITLES[figure]} by {label[:30]}")
