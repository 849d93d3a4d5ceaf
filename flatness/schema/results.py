"""What a job gives back. docs/measures.md defines each figure."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Literal, Self

from pydantic import Field, computed_field

from flatness.schema.figures import (
    FIGURES,
    AverageFlatness,
    ClassFigures,
    CurvePoint,
    Figures,
    Flatness,
    Measures,
    with_fields,
)
from flatness.schema.settings import ResolvedLandscapeSettings, ResolvedSettings
from flatness.schema.shown import Shown
from flatness.schema.tensors import Tensors

if TYPE_CHECKING:
    from torch import Tensor

Gain = Literal["onednn", "interpreter", "cuda_graphs", "stacking"]

FEWEST_SURVIVORS = 0.05  # of the examples that are right when clean. A result with no more is saturated.


def is_saturated(clean_error: float, robust_error: float) -> bool:
    return clean_error < 1 and 1 - robust_error <= FEWEST_SURVIVORS * (1 - clean_error)


class Evidence(Figures):
    """Signs that the search worked."""

    late_rise: float = Field(description="The share of the robust loss that the last search steps added.")
    zero_gradients: float = Field(description="The share of examples whose input gradient was all zero.")
    non_finite_gradients: float
    gradient_free_loss: float = Field(description="What a search without gradients found on the probed examples.")
    gradient_loss: float = Field(description="What the gradient search found on the same examples.")
    adjustments: list[str] = Field(description="What had to be undone to measure the model, such as a final softmax.")
    logit_gap: float | None = Field(None, description="The mean lead of the predicted class over the next, when clean.")
    perturbed_layers: list[str]
    fixed_layers: list[str] = Field(description="Parameters that ν leaves alone: normalisation, and unused ones.")


class Provenance(Figures):
    model_sha256: str
    sample_sha256: str
    versions: dict[str, str]
    device: str
    search_precision: str
    lowered: bool = Field(description="Whether every pass ran a graph that was recorded once and optimised.")
    engine: str | None = Field(None, description="The engine's revision: a hash of its code.")
    gains: list[Gain] = Field([], description="What the passes ran with, beyond plain `torch.fx`.")
    fallbacks: list[str] = Field([], description="Each quicker way that was given up, and why.")


class Cost(Figures):
    gradient_passes_per_example: float
    forward_passes_per_example: float
    seconds: float


class Result(Measures, Shown):
    """A measurement's figures. What was not asked for is None."""

    robustness_curve: list[CurvePoint] | None = None
    average_sweep: list[AverageFlatness] | None = None
    worst_sweep: list[Flatness] | None = None
    per_class: list[ClassFigures] = Field([], repr=False)
    usable_epsilon: float | None = Field(None, description="Where it is `saturated`: an ε at which it is not.")
    evidence: Evidence
    settings: ResolvedSettings
    provenance: Provenance
    cost: Cost
    _tensors: Tensors | None = None

    def with_tensors(self, tensors: Tensors | None) -> Self:
        self._tensors = tensors
        return self

    @property
    def tensors(self) -> Tensors | None:
        """With `keep_points`, as are the next three."""
        return self._tensors

    @property
    def points(self) -> "Tensor | None":
        """The adversarial images that give the robust loss, in the order of `per_example`."""
        return self._tensors.points if self._tensors else None

    @property
    def worst_points(self) -> "Tensor | None":
        """Those that give the worst case's `perturbed_loss`, under `worst_shift`."""
        return self._tensors.worst_points if self._tensors else None

    @property
    def worst_shift(self) -> "Mapping[str, Tensor] | None":
        """The worst ν, by the names of the parameters that it is added to."""
        return self._tensors.worst_shift if self._tensors else None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def saturated(self) -> bool:
        """The attack broke nearly every example, so losses and flatness show only how large the logits are."""
        return is_saturated(self.clean_error.value, self.robust_error.value)


@with_fields(dict.fromkeys(FIGURES, (list[float] | None, None)))
class PerExample(Figures):
    """One entry per example in each list. The same sample always comes in the same order, so two models pair up."""

    index: list[int] = Field(description="The example's position in its split.")
    label: list[int]
    file: list[str] | None = Field(None, description="Where the dataset has files.")
    class_name: list[str | None] | None = Field(None, description="Where the dataset or `classes` names the classes.")
    clean_loss: list[float]
    clean_error: list[bool] | list[float] = Field(description="For a random model, the share of its draws that erred.")
    robust_loss: list[float]
    robust_error: list[bool] | list[float]
    draw_group: list[int] | None = Field(None, description="Examples with the same number share their draws of ν.")
    average_flatness_depth_errors: list[float] | None = Field(
        None, description="By draw: its part in the error that comes from searching only some draws deeply."
    )
    average_flatness_by_draw: list[float] | None = Field(
        None, description="Where all examples share each draw (the `paper` preset): the mean under each of them."
    )


class Example(Figures):
    """Which example is meant. The names are there if the dataset, or `classes`, has them."""

    index: int
    label: int
    file: str | None = None
    class_name: str | None = None


class Picture(Example):
    """An example before and after the attack. Images are PNG files in base64."""

    clean_prediction: int
    clean_prediction_name: str | None = None
    adversarial_prediction: int
    adversarial_prediction_name: str | None = None
    clean: str = Field(pattern=r"^[A-Za-z0-9+/=]*$")
    adversarial: str = Field(pattern=r"^[A-Za-z0-9+/=]*$")


class Measurement(Result):
    """A result, with the per-example values behind it."""

    per_example: PerExample = Field(repr=False)
    pictures: list[Picture] = Field(repr=False)

    @property
    def result(self) -> Result:
        """The figures alone."""
        return Result(**{name: getattr(self, name) for name in Result.model_fields})


class Surface(Figures):
    """`losses[i][j]` lies `steps[i]` along the first direction and `steps[j]` along the second."""

    losses: list[list[float]]
    clean_losses: list[list[float]]


class Landscape(Shown):
    """The loss at `steps` times the direction, from the model's own weights at step 0."""

    steps: list[float]
    losses: list[float] = Field(description="Robust loss.")
    clean_losses: list[float]
    standard_errors: list[float] | None = Field(None, description="Of `losses`, across random directions.")
    surface: Surface | None = None
    saturated: bool = Field(False, description="At step 0, as for a measurement.")
    usable_epsilon: float | None = None
    evidence: Evidence
    settings: ResolvedLandscapeSettings
    provenance: Provenance
    cost: Cost


class Progress(Figures):
    stage: str = Field(max_length=100)
    fraction: float = Field(ge=0, le=1)
    seconds_left: float | None = None

    def as_part(self, name: str, number: int, parts: int) -> "Progress":
        """The progress of a whole of equal `parts`, when this is that of part `number`, counted from 0."""
        fraction = (number + self.fraction) / parts
        known = self.seconds_left is not None and self.fraction < 1
        return Progress(
            stage=f"{name}: {self.stage}"[-100:],
            fraction=fraction,
            seconds_left=(self.seconds_left or 0) / (1 - self.fraction) * (1 - fraction) * parts if known else None,
        )


OnProgress = Callable[[Progress], None]
