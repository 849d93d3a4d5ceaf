"""The table of figures, `Measures`. It drives requests, results, wording, the gate, studies and plots.

docs/measures.md defines each figure, and docs/architecture.md says how to add one.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, create_model

Model = TypeVar("Model", bound=BaseModel)


class Figures(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)


class Estimate(Figures):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float


Shortfall = Annotated[float | None, Field(description="An estimate of what far more search would add.")]


class Searched(Estimate):
    """A figure that a stronger search may raise."""

    shortfall: Shortfall = None


class Flatness(Searched):
    """How far the loss rises when the weights move by `radius`. Lower is flatter."""

    radius: float
    perturbed_loss: float


class AverageFlatness(Flatness):
    monte_carlo_error: float = Field(description="The standard error that comes from the draws of ν alone.")
    draws: int
    reached_target: bool | None = Field(None, description="Whether the `monte_carlo_error` asked for was reached.")


class CleanFlatness(Figures):
    """Both measures for the loss without an attacker (ε = 0)."""

    average: AverageFlatness
    worst: Flatness


class LayerFlatness(Figures):
    """Both measures when only this layer moves."""

    layer: str
    parameters: int
    average: Estimate
    worst: Estimate


class CurvePoint(Figures):
    epsilon: float
    robust_loss: Estimate
    robust_error: Estimate


class LossSplit(Figures):
    """Robust loss of the examples that withstood the attack and of the others. None where there are under two."""

    correct: Estimate | None
    wrong: Estimate | None


class ClassFigures(Figures):
    """Of the sample's examples of one class. Its recall is 1 less its `clean_error`."""

    label: int
    name: str | None = None
    examples: int
    clean_error: Estimate
    robust_error: Estimate
    robust_loss: Estimate | None = Field(description="None for a single example.")


class Hessian(Figures):
    """Of the clean loss. Unlike flatness, it changes when the weights are rescaled."""

    largest: float
    smallest: float
    trace: float
    convexity: float = Field(description="|smallest| / |largest|.")
    largest_residual: float = Field(description="An eigenvalue lies within this distance of `largest`.")
    smallest_residual: float
    trace_error: float = Field(description="The standard error of `trace`.")
    products: int = Field(description="Hessian-vector products over the sample.")
    converged: bool


@dataclass(frozen=True)
class Figure:
    """Marks a field as a mean over the examples, which tables and plots show and a check can compare."""

    title: str
    kind: Literal["loss", "error", "flatness"]
    meaning: str
    # A check's `auto` tolerance: what retraining may add, from the baseline's figures. Checks skip it without one.
    tolerance: Callable[[Mapping[str, float]], float] | None = None
    has_draws: bool = False  # of ν, which the examples of a `draw_group` share
    depends_on_size: bool = False  # of the sample, so that a larger one gives another quantity


class Measures(Figures):
    """What was not asked for is None. Each such field is a measure, with a module of its name in engine/measures."""

    clean_loss: Annotated[Estimate, Figure("Clean loss", "loss", "The loss on the images as they are")]
    clean_error: Annotated[Estimate, Figure("Clean error", "error", "Share misclassified as they are", lambda _: 0.04)]
    robust_loss: Annotated[
        Searched,
        Figure(
            "Robust loss",
            "loss",
            "The loss under the strongest attack found",
            lambda of: max(0.1 * of["robust_loss"], 0.35 * (of["robust_loss"] - of["clean_loss"])),
        ),
    ]
    robust_error: Annotated[
        Estimate,
        Figure(
            "Robust error",
            "error",
            "Share misclassified under attack",
            lambda of: max(0.04, 0.25 * (of["robust_error"] - of["clean_error"])),
        ),
    ]
    robust_loss_split: LossSplit
    average_flatness: Annotated[
        AverageFlatness | None,
        Figure(
            "Average-case flatness",
            "flatness",
            "Rise in robust loss under random weight changes; lower is flatter",
            lambda of: 0.3 * (of["robust_loss"] + of["average_flatness"]),
            has_draws=True,
        ),
    ] = None
    worst_flatness: Annotated[
        Flatness | None,
        Figure(
            "Worst-case flatness",
            "flatness",
            "Rise in robust loss under the worst weight change",
            lambda of: 1.5 * of["worst_flatness"],
            depends_on_size=True,
        ),
    ] = None
    clean_flatness: CleanFlatness | None = None
    layer_flatness: list[LayerFlatness] | None = None
    hessian: Hessian | None = None


MEASURES = ("robust_loss", *(name for name, field in Measures.model_fields.items() if not field.is_required()))
FIGURES = {
    name: mark for name, field in Measures.model_fields.items() for mark in field.metadata if isinstance(mark, Figure)
}


def figures_of(*kinds: str) -> list[str]:
    """The figures' names, kind by kind."""
    return [name for kind in kinds for name, figure in FIGURES.items() if figure.kind == kind]


CHECKED = [name for name in figures_of("error", "loss", "flatness") if FIGURES[name].tolerance is not None]


def with_fields(fields: Mapping[str, Any]) -> Callable[[type[Model]], type[Model]]:
    """Give a model a field for each of some figures, as (type, default). Those that it declares itself stay."""

    def decorate(model: type[Model]) -> type[Model]:
        added = {name: field for name, field in fields.items() if name not in model.model_fields}
        return create_model(model.__name__, __base__=model, __module__=model.__module__, __doc__=model.__doc__, **added)

    return decorate
