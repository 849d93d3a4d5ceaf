"""Measurements: their headline figures, and whichever curves, sweeps and layers they hold."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flatness.reports.plots.marks import band, legend, mark_saturated, panels, rows_named, titled, whiskers
from flatness.reports.wording import TITLES
from flatness.schema.figures import FIGURES, figures_of
from flatness.schema.results import Result

Results = Mapping[str, Result]
GROUPS = {
    "Loss": figures_of("loss"),
    "Error": figures_of("error"),
    "Flatness (lower is flatter)": figures_of("flatness"),
}


def draw_results(figure: Figure, results: Results) -> None:
    drawings = list(_drawings(results))
    mark_saturated(figure, results)
    for axes, draw in zip(panels(figure, len(drawings)), drawings, strict=True):
        draw(axes, results)
    legend(figure.axes[0])
    layers = max(len(result.layer_flatness or ()) for result in results.values())
    figure.set_figheight(figure.get_figheight() * (0.7 if len(drawings) <= 3 else min(max(layers / 16, 1), 8)))


def _drawings(results: Results) -> Iterator[Callable[[Axes, Results], None]]:
    def any_has(field: str) -> bool:
        return any(getattr(result, field) for result in results.values())

    yield from (partial(_headline, title) for title, figures in GROUPS.items() if any(map(any_has, figures)))
    if any_has("robustness_curve"):
        yield from (partial(_curve, "robust_loss"), partial(_curve, "robust_error"))
    for case in ("average", "worst"):
        if any_has(f"{case}_sweep"):
            yield partial(_sweep, case)
    if any_has("layer_flatness"):
        yield from (partial(_layers, "average"), partial(_layers, "worst"))


def _offsets(results: Results) -> Iterator[tuple[float, str, Result]]:
    for number, (name, result) in enumerate(results.items()):
        yield 0.6 * (number - (len(results) - 1) / 2) / len(results), name, result


def _headline(title: str, axes: Axes, results: Results) -> None:
    figures = [name for name in GROUPS[title] if any(getattr(result, name) for result in results.values())]
    for offset, name, result in _offsets(results):
        known = {row + offset: getattr(result, f) for row, f in enumerate(figures) if getattr(result, f)}
        whiskers(axes, list(known), list(known.values()), name)
    rows_named(axes, [TITLES[name].lower().removesuffix(f" {FIGURES[name].kind}") for name in figures])
    titled(axes, figures[0], "x")
    axes.set_title(title.partition(" (")[0] if any(result.saturated for result in results.values()) else title)
    axes.set_xlim(left=min(axes.get_xlim()[0], 0))


def _curve(figure: str, axes: Axes, results: Results) -> None:
    for name, result in results.items():
        curve = result.robustness_curve or []
        band(axes, [point.epsilon for point in curve], [getattr(point, figure) for point in curve], name)
    titled(axes, figure)
    axes.set_xlabel("ε")


def _sweep(case: str, axes: Axes, results: Results) -> None:
    for name, result in results.items():
        sweep = getattr(result, f"{case}_sweep") or []
        band(axes, [each.radius for each in sweep], sweep, name)
    titled(axes, f"{case}_flatness")
    axes.set_xlabel("radius ξ")


def _layers(case: str, axes: Axes, results: Results) -> None:
    names = list({each.layer: None for result in results.values() for each in result.layer_flatness or ()})
    for offset, name, result in _offsets(results):
        layers = result.layer_flatness or []
        whiskers(axes, [names.index(each.layer) + offset for each in layers], [getattr(e, case) for e in layers], name)
    rows_named(axes, names)
    axes.set_title(f"{TITLES[f'{case}_flatness']} by layer")
