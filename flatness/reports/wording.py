"""How figures are named and written wherever people read them: tables, reports, plots and pages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel

from flatness.decisions.fingerprint import differences
from flatness.decisions.saturation import epsilon_text, saturation
from flatness.schema.checks import BY_CLASS, Finding
from flatness.schema.choices import LOSSES, NORMS, SCALINGS
from flatness.schema.figures import FIGURES, ClassFigures, Estimate, figures_of
from flatness.schema.rankings import INCIDENTAL, OWN
from flatness.schema.results import Landscape, Result
from flatness.schema.settings import (
    NORMALIZATIONS,
    Normalization,
    ResolvedLandscapeSettings,
    ResolvedOptions,
    usual_radii,
)

TITLES = {name: figure.title for name, figure in FIGURES.items()} | {
    "robust_loss_gap": "Robust generalisation gap",
    "clean_average_flatness": "Clean average-case flatness",
    "clean_worst_flatness": "Clean worst-case flatness",
}
NAMED_IN_CONDITIONS = (
    "split",
    "held_out",
    "examples",
    "norm",
    "epsilon",
    "auto_epsilon",
    "loss",
    "scaling",
    "temperature",
)
WORDS = {"epsilon": "ε", "average_radius": "average-case radius", "worst_radius": "worst-case radius"}
CHOICES = {"loss": LOSSES, "scaling": {name: scaling.words for name, scaling in SCALINGS.items()}}
CLASSES_SHOWN = 12
NOTABLE_SHORTFALL = {"loss": 0.01, "error": 0.01, "flatness": 0.03}  # of the figure


class Table(NamedTuple):
    title: str
    columns: tuple[str, ...]
    rows: list[tuple[str, ...]]


def number(figure: str, value: float | None, *, change: bool = False) -> str:
    sign = "+" if change else ""
    if value is None:
        return "–"
    if BY_CLASS.get(figure, figure) in figures_of("error"):
        return f"{100 * value:{sign}z.1f}{' pt' if change else '%'}"
    return f"{value:{sign}z.{3 if abs(value) < 100 else 0}f}"


def interval(figure: str, estimate: Estimate | Finding, *, change: bool = False) -> str:
    return " to ".join(number(figure, bound, change=change) for bound in (estimate.low, estimate.high))


def with_interval(figure: str, estimate: Estimate | None) -> str:
    return f"{number(figure, estimate.value)} ({interval(figure, estimate)})" if estimate else "–"


def conditions(settings: ResolvedOptions) -> str:
    split = "held-out" if settings.held_out else settings.split
    threat = f"{NORMS[settings.norm].symbol} ε = {'auto' if settings.auto_epsilon else epsilon_text(settings.epsilon)}"
    chosen = (
        words[value] for name, words in CHOICES.items() if (value := getattr(settings, name)) != next(iter(words))
    )
    tempered = [f"temperature {settings.temperature:g}"] * (settings.temperature != 1)
    return ", ".join((f"{settings.examples} {split} examples", threat, *chosen, *tempered))


def typed(name: str, value: object) -> str:
    """An option's value, as it would be given."""
    if isinstance(value, Normalization):
        presets = (preset for preset, known in NORMALIZATIONS.items() if known == value)
        return next(presets, f"{typed('', value.mean)}/{typed('', value.std)}")
    if isinstance(value, tuple | list):
        return ("\n" if name == "classes" else ", ").join(typed(name, each) for each in value)
    if isinstance(value, float):
        text = epsilon_text(value) if name.startswith("epsilon") else ""
        return text if "/" in text else repr(value).removesuffix(".0")
    return "" if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def unusual(request: BaseModel) -> dict[str, Any]:
    """The fields that would not be the same if they were left out."""
    usual = {name: field.default for name, field in type(request).model_fields.items()}
    usual |= usual_radii(request.scaling) if isinstance(request, ResolvedOptions) else {}
    return {name: value for name, value in request if value != usual[name]}


def particulars(settings: ResolvedOptions) -> dict[str, str]:
    """The options that are not at their defaults, and that `conditions` leaves out."""
    said = {*NAMED_IN_CONDITIONS, "length", "points"}
    given = {name: value for name, value in unusual(settings).items() if name not in said}
    if isinstance(settings, ResolvedLandscapeSettings):
        given = {"direction": settings.direction, "length": settings.length, **given, "points": settings.points}
    return {name: f"{len(value)} names" if name == "classes" else typed(name, value) for name, value in given.items()}


def what_differs(results: Sequence[Result | Landscape], *ignored: str) -> str:
    """All that keeps the results from being compared."""
    harmless = (*OWN, *INCIDENTAL, "the search's precision", *ignored)
    return ", ".join(WORDS.get(name, name.replace("_", " ")) for name in differences(results) if name not in harmless)


def weakest_first(classes: Iterable[ClassFigures]) -> list[ClassFigures]:
    return sorted(classes, key=lambda each: (-each.robust_error.low, -each.clean_error.low))


def result_tables(result: Result) -> Iterator[Table]:
    estimates = {figure: getattr(result, figure) for figure in FIGURES}
    rows = [
        (
            TITLES[f],
            number(f, e.value),
            interval(f, e),
            number(f, getattr(e, "shortfall", None), change=True),
            _meaning(f, result),
        )
        for f, e in estimates.items()
        if e
    ]
    yield Table(conditions(result.settings), ("Figure", "Value", "95% interval", "More search", "Meaning"), [*rows])
    if len(result.per_class) > 1:
        yield class_table(result)
    if clean := result.clean_flatness:
        both = [(TITLES[f"clean_{name}_flatness"], with_interval("", estimate)) for name, estimate in clean]
        yield Table("Without an attacker", ("Figure", "Value"), [*both])
    if curve := result.robustness_curve:
        points = [(epsilon_text(p.epsilon), *(with_interval(f, e) for f, e in p if f != "epsilon")) for p in curve]
        yield Table("Robustness curve", ("ε", "Robust loss", "Robust error"), points)
    for figure, sweep in (("average_flatness", result.average_sweep), ("worst_flatness", result.worst_sweep)):
        if sweep:
            by_radius = [(f"{each.radius:g}", with_interval(figure, each)) for each in sweep]
            yield Table(f"{TITLES[figure]} by radius", ("Radius", "Value"), [*by_radius])
    if layers := result.layer_flatness:
        by_layer = [
            (e.layer, str(e.parameters), with_interval("", e.average), with_interval("", e.worst)) for e in layers
        ]
        yield Table("Flatness when one layer moves", ("Layer", "Weights", "Average case", "Worst case"), [*by_layer])
    if hessian := result.hessian:
        yield Table(
            "Hessian of the clean loss" + ("" if hessian.converged else " (not converged)"),
            ("Figure", "Value", "Error"),
            [
                ("Largest eigenvalue", f"{hessian.largest:.4g}", f"at most {hessian.largest_residual:.2g}"),
                ("Smallest eigenvalue", f"{hessian.smallest:.4g}", f"at most {hessian.smallest_residual:.2g}"),
                ("Trace", f"{hessian.trace:.4g}", f"standard error {hessian.trace_error:.2g}"),
                ("Convexity", f"{hessian.convexity:.3g}", ""),
            ],
        )


def class_table(result: Result) -> Table:
    shown, figures, title = result.per_class, ("clean_error", "robust_error", "robust_loss"), "By class"
    if len(shown) > CLASSES_SHOWN:
        title = f"The {CLASSES_SHOWN} least robust of {len(shown)} classes"
        shown = weakest_first(shown)[:CLASSES_SHOWN]
    rows = [
        (e.name or str(e.label), str(e.examples), *(with_interval(f, getattr(e, f)) for f in figures)) for e in shown
    ]
    return Table(title, ("Class", "Examples", *(TITLES[f] for f in figures)), rows)


def saturation_note(result: Result | Landscape) -> str | None:
    return f"Saturated. {saturation(result)}" if result.saturated else None


def _meaning(figure: str, result: Result) -> str:
    is_void = result.saturated and (figure == "robust_loss" or FIGURES[figure].kind == "flatness")
    return "Saturated: says nothing of the model at this ε" if is_void else FIGURES[figure].meaning


def notes(result: Result | Landscape) -> Iterator[str]:
    yield from result.evidence.adjustments
    yield from result.provenance.fallbacks
    average = getattr(result, "average_flatness", None)
    if average:
        missed = " The target was not reached within `max_sweeps`." if average.reached_target is False else ""
        error = average.monte_carlo_error
        yield f"The average case has a Monte Carlo error of {error:.2g}, from {average.draws} draws.{missed}"
    for name, figure in FIGURES.items():
        estimate = getattr(result, name, None)
        shortfall = getattr(estimate, "shortfall", None)
        if estimate and shortfall and shortfall > max(NOTABLE_SHORTFALL[figure.kind] * abs(estimate.value), 1e-3):
            advice = " The preset `thorough` searches further." * (getattr(result.settings, "preset", "") == "fast")
            yield f"{figure.title} would rise by about {shortfall:.2g} with far more search.{advice}"
    passes, seconds = result.cost.gradient_passes_per_example, result.cost.seconds
    yield f"{passes:.0f} gradient passes an example took {seconds:.1f} s on {result.provenance.device}."


def landscape_table(landscape: Landscape) -> Table:
    count = len(landscape.steps)
    shown = sorted({round(place * (count - 1) / 10) for place in range(11)} | {count // 2})
    rows = [
        (f"{landscape.steps[i]:+.2f}", number("", landscape.losses[i]), number("", landscape.clean_losses[i]))
        for i in shown
    ]
    settings = landscape.settings
    title = f"{settings.direction.capitalize()} direction of length {settings.length:g}; {conditions(settings)}"
    return Table(title, ("Step", "Robust loss", "Clean loss"), [*rows])
