"""Measurements: their headline figures, and whichever classes, curves, sweeps and layers they hold."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from flatness.reports.plots.captions import captions_of, styles_of
from flatness.reports.plots.layout import panels
from flatness.reports.plots.marks import band, rows_named, titled, whiskers
from flatness.reports.wording import CLASSES_SHOWN, TITLES, weakest_first
from flatness.schema.figures import ClassFigures, Estimate, figures_of
from flatness.schema.results import Result

Results = Mapping[str, Result]


def draw_results(figure: Figure, results: Results) -> list[str]:
    drawings = list(_drawings(results))
    for axes, draw in zip(panels(figure, len(drawings)), drawings, strict=True):
        draw(axes, results)
    return [*captions_of(results)]


def _drawings(results: Results) -> Iterator[Callable[[Axes, Results], None]]:
    def any_has(field: str) -> bool:
        return any(getattr(result, field) for result in results.values())

    yield from (partial(_headline, "loss"), partial(_headline, "error"))
    yield from (partial(_flatness, figure) for figure in figures_of("flatness") if any_has(figure))
    if any(len(result.per_class) > 1 for result in results.values()):
        yield from (partial(_classes, "clean_error"), partial(_classes, "robust_error"))
    if any_has("robustness_curve"):
        yield from (partial(_curve, "robust_loss"), partial(_curve, "robust_error"))
    for case in ("average", "worst"):
        if any_has(f"{case}_sweep"):
            yield partial(_sweep, case)
    if any_has("layer_flatness"):
        yield from (partial(_layers, "average"), partial(_layers, "worst"))


def _rows(
    axes: Axes, results: Results, figure: str, rows_of: Callable[[Result], Mapping[str, Estimate | None]]
) -> None:
    """Named rows, in which the results lie one under another."""
    names = list({name: None for result in results.values() for name in rows_of(result)})
    for number, (result, style) in enumerate(zip(results.values(), styles_of(results).values(), strict=True)):
        offset = 0.7 * (number - (len(results) - 1) / 2) / len(results)
        known = {names.index(name) + offset: estimate for name, estimate in rows_of(result).items() if estimate}
        whiskers(axes, [*known], [*known.values()], **style)
    rows_named(axes, names)
    titled(axes, figure, "x")
    axes.set_xlim(left=min(axes.get_xlim()[0], 0))


def _headline(kind: str, axes: Axes, results: Results) -> None:
    figures = {TITLES[name].lower().removesuffix(f" {kind}"): name for name in figures_of(kind)}
    _rows(axes, results, f"robust_{kind}", lambda result: {row: getattr(result, f) for row, f in figures.items()})
    axes.set_title(kind.capitalize())


def _flatness(figure: str, axes: Axes, results: Results) -> None:
    _rows(axes, results, figure, lambda r: {f"ξ = {own.radius:g}": own} if (own := getattr(r, figure)) else {})
    if not any(result.saturated for result in results.values()):
        axes.set_title(f"{TITLES[figure]} (lower is flatter)")


def _classes(figure: str, axes: Axes, results: Results) -> None:
    def name(each: ClassFigures) -> str:
        return f"{each.name} ({each.label})" if each.name else str(each.label)

    classes = weakest_first(each for result in results.values() for each in result.per_class)
    names = [*dict.fromkeys(map(name, classes))]

    def rows_of(result: Result) -> dict[str, Estimate | None]:
        own = {name(each): getattr(each, figure) for each in result.per_class}
        return {row: own.get(row) for row in names[:CLASSES_SHOWN]}

    _rows(axes, results, figure, rows_of)
    which = f": the {CLASSES_SHOWN} least robust of {len(names)}" * (len(names) > CLASSES_SHOWN)
    axes.set_title(f"{TITLES[figure]} by class{which}")


def _curve(figure: str, axes: Axes, results: Results) -> None:
    for name, style in styles_of(results).items():
        curve = results[name].robustness_curve or []
        band(axes, [point.epsilon for point in curve], [getattr(point, figure) for point in curve], **style)
    titled(axes, figure)
    axes.set_xlabel("ε")


def _sweep(case: str, axes: Axes, results: Results) -> None:
    for name, style in styles_of(results).items():
        sweep = getattr(results[name], f"{case}_sweep") or []
        band(axes, [each.radius for each in sweep], sweep, **style)
    titled(axes, f"{case}_flatness")
    axes.set_xlabel("radius ξ")


def _layers(case: str, axes: Axes, results: Results) -> None:
    figure = f"{case}_flatness"
    _rows(axes, results, figure, lambda result: {e.layer: getattr(e, case) for e in result.layer_flatness or ()})
    axes.set_title(f"{TITLES[figure]} by layer")
