"""What to measure, on which examples, against which attacker."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, model_validator

from flatness import limits
from flatness.errors import FlatnessError, nearest
from flatness.schema.choices import LOSSES, NORMS, SCALINGS
from flatness.schema.figures import MEASURES
from flatness.schema.requests import Request, one_of

DEFAULT_EXAMPLES, MOST_EXAMPLES = 1000, 100_000
LONGEST_LIST = 16
AUTO = "auto"
TEMPERATURES = (1e-4, 1e4)
DEFAULT_MEASURES = ("robust_loss", "average_flatness", "worst_flatness")

Preset = Literal["fast", "paper", "thorough"]
Precision = Literal["auto", "float32", "bfloat16"]
Direction = Literal["random", "adversarial", "hessian"]


def read_fraction(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("Give a number, or a fraction such as '8/255'.")
    if not isinstance(value, str):
        return value
    numerator, slash, denominator = value.partition("/")
    try:
        return float(numerator) / (float(denominator) if slash else 1)
    except (ValueError, ZeroDivisionError):
        raise ValueError(f"{value[:50]!r} is not a number, such as 0.03, or a fraction, such as 8/255.") from None


def read_list(value: object) -> object:
    """A list may be typed as one text with commas, as it is on the command line."""
    if isinstance(value, str):
        value = [part.strip() for part in value.split(",") if part.strip()]
    if isinstance(value, list | tuple) and len(value) > LONGEST_LIST:
        raise ValueError(f"Give at most {LONGEST_LIST} values.")
    return [value] if isinstance(value, int | float) else value


def in_standard_order(measures: tuple[str, ...]) -> tuple[str, ...]:
    """Every measure rests on the robust loss. One order makes equal requests equal."""
    return tuple(name for name in MEASURES if name in {"robust_loss", *measures})


SplitName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_-]{1,64}$", to_lower=True)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=300)]
Number = Annotated[float, Field(ge=0, le=1000), BeforeValidator(read_fraction, json_schema_input_type=float | str)]
Numbers = Annotated[
    tuple[Number, ...],
    BeforeValidator(read_list),
    AfterValidator(lambda numbers: tuple(sorted(set(numbers)))),
]


class Normalization(Request):
    """`(image - mean) / std`, by channel, for a model that was trained with that step outside it."""

    mean: Annotated[tuple[float, ...], Field(min_length=1, max_length=4), BeforeValidator(read_list)]
    std: Annotated[
        tuple[Annotated[float, Field(gt=0)], ...], Field(min_length=1, max_length=4), BeforeValidator(read_list)
    ]

    @model_validator(mode="after")
    def _on_the_unit_scale(self) -> Self:
        if max(map(abs, (*self.mean, *self.std))) > 2:
            raise ValueError("Images are in [0, 1], so mean and std must be on that scale: divide them by 255.")
        return self


NORMALIZATIONS = {
    "imagenet": Normalization(mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225)),
    "cifar10": Normalization(mean=(0.4914, 0.4822, 0.4465), std=(0.2470, 0.2435, 0.2616)),
    "cifar100": Normalization(mean=(0.5071, 0.4865, 0.4409), std=(0.2673, 0.2564, 0.2762)),
    "svhn": Normalization(mean=(0.4377, 0.4438, 0.4728), std=(0.1980, 0.2010, 0.1970)),
    "mnist": Normalization(mean=(0.1307,), std=(0.3081,)),
    "fashion-mnist": Normalization(mean=(0.2860,), std=(0.3530,)),
    "symmetric": Normalization(mean=(0.5,), std=(0.5,)),
    "none": Normalization(mean=(0.0,), std=(1.0,)),
    "0-255": Normalization(mean=(0.0,), std=(1 / 255,)),
}


def read_normalization(value: object) -> object:
    if isinstance(value, tuple | list) and len(value) == 2:  # of numbers, lists, arrays or tensors
        mean, std = (each.flatten().tolist() if hasattr(each, "flatten") else each for each in value)
        return {"mean": mean, "std": std}
    if not isinstance(value, str):
        return value
    # As 0.27/0.35, or as the probes and training scripts write it: mean [0.27] and std [0.35].
    if len(halves := re.split("/|std", value[:400], flags=re.IGNORECASE)) == 2:
        mean, std = (re.sub(r"(?i)mean|and|[][()=:]", " ", half).replace(",", " ").split() for half in halves)
        return {"mean": mean, "std": std}
    for name, normalization in NORMALIZATIONS.items():
        if [*filter(str.isalnum, name)] == [*filter(str.isalnum, value[:100].lower())]:
            return normalization
    raise ValueError(f"Unknown preset {value[:100]!r}. {nearest(value, NORMALIZATIONS)}")


class Options(Request):
    """What every kind of job shares: the sample, the attacker, and how to call the model."""

    split: SplitName = Field("test", description="Of the dataset.")
    examples: int | None = Field(None, ge=2, le=MOST_EXAMPLES, description="Default: 1000, or all of a smaller split.")
    held_out: bool = Field(False, description="Take the examples from the end of the split, not from its start.")
    norm: Annotated[str, one_of(NORMS)] = Field("linf", description=f"Of the attacker: {', '.join(NORMS)}.")
    epsilon: Number | None = Field(
        None,
        description="For images in [0, 1], or auto. Default: 8/255 for L∞ (MNIST 0.3, Fashion-MNIST 0.1)"
        + "".join(f", {norm.usual_epsilon:g} for {norm.symbol}" for norm in NORMS.values() if not norm.is_per_pixel)
        + ".",
    )
    auto_epsilon: bool = Field(
        False, description="Halve `epsilon` until the model withstands it in part, as `epsilon` auto does."
    )
    loss: Annotated[str, one_of(LOSSES)] = Field("cross_entropy", description=f"One of: {', '.join(LOSSES)}.")
    scaling: Annotated[str, one_of(SCALINGS)] = Field(
        "layer", description=f"The parts of the weights whose size bounds ν: {', '.join(SCALINGS)}."
    )
    seed: int = Field(0, ge=0, lt=2**32)
    normalize: (
        Annotated[Normalization, BeforeValidator(read_normalization, json_schema_input_type=Normalization | str)] | None
    ) = Field(
        None,
        description="If the model expects normalised images: a preset such as imagenet, or MEAN/STD.",
    )
    output: Annotated[str, Field(max_length=100, coerce_numbers_to_str=True)] | None = Field(
        None, description="The key or position of the class scores, where several outputs could be them."
    )
    classes: Annotated[tuple[Name, ...], Field(min_length=2, max_length=limits.CLASSES)] | None = Field(
        None, description="The names of the model's classes, in its order. Outside HTTP, a file with one a line."
    )
    fixed_layers: Annotated[tuple[Name, ...], BeforeValidator(read_list)] = Field(
        (), description="Layers that ν leaves alone: names of parameters or of modules, in which * matches anything."
    )
    temperature: float = Field(1.0, ge=TEMPERATURES[0], le=TEMPERATURES[1], description="Divide the logits by this.")
    allow_chance: bool = Field(
        False, description="Measure a model that does no better than guessing, or that fits other labels better."
    )
    randomised: bool = Field(
        False, description="The model is random by design: take its gradients, losses and errors as means over that."
    )
    precision: Annotated[Precision, one_of(Precision)] = Field(
        "auto",
        description="auto, float32 or bfloat16, for the search only. Every reported loss is computed in float32.",
    )

    @model_validator(mode="before")
    @classmethod
    def _read_auto(cls, data: object) -> object:
        if isinstance(data, Mapping) and str(data.get("epsilon")).strip().lower() == AUTO:
            return {**data, "epsilon": None, "auto_epsilon": True}
        return data

    @model_validator(mode="after")
    def _epsilons_on_the_unit_scale(self) -> Self:
        for epsilon in self._all_epsilons():
            if NORMS[self.norm].is_per_pixel and epsilon >= 1:
                raise ValueError(
                    f"An {NORMS[self.norm].symbol} epsilon of {epsilon:g} allows any image, as pixels are in [0, 1]: "
                    f"did you mean {epsilon:g}/255?"
                )
        return self

    def _all_epsilons(self) -> tuple[float, ...]:
        return (self.epsilon or 0,)

    def _filled(self, available: int, usual_epsilon: float | None, usual_examples: int) -> dict[str, object]:
        """The fields, with the defaults that depend on the split: its size, and its usual L∞ epsilon if it has one."""
        if self.examples is not None and self.examples > available:
            raise FlatnessError(
                "too_many_examples",
                f"{self.examples} examples were asked for, but the split has {available}. "
                "Ask for fewer, or leave `examples` out.",
            )
        norm = NORMS[self.norm]
        default = usual_epsilon if usual_epsilon and norm.is_per_pixel else norm.usual_epsilon
        return dict(
            self,
            examples=self.examples or min(usual_examples, available),
            epsilon=default if self.epsilon is None else self.epsilon,
        )


class ResolvedOptions(Options):
    """Options with every default filled in."""

    examples: int = Field(ge=2, le=MOST_EXAMPLES)
    epsilon: Number

    def answers(self, asked: "ResolvedOptions") -> bool:
        """Whether these, a result's, are the options that were `asked` for."""
        found = {"epsilon": min(self.epsilon, asked.epsilon), "auto_epsilon": False} if asked.auto_epsilon else {}
        return self == asked.changed(**found)


AnyOptions = TypeVar("AnyOptions", bound=Options)


def _by_scaling(radius: str) -> str:
    return f"Default: {', '.join(f'{getattr(row, radius):g} by {name}' for name, row in SCALINGS.items())}."


def usual_radii(scaling: str) -> dict[str, float]:
    return {name: getattr(SCALINGS[scaling], name) for name in ("average_radius", "worst_radius")}


class Settings(Options):
    """The options of a measurement."""

    measures: Annotated[
        tuple[Annotated[str, one_of(MEASURES)], ...],
        Field(min_length=1),
        BeforeValidator(read_list),
        AfterValidator(in_standard_order),
    ] = Field(
        DEFAULT_MEASURES,
        description=f"Also: {', '.join(name for name in MEASURES if name not in DEFAULT_MEASURES)}.",
    )
    average_radius: Number | None = Field(
        None, description=f"ξ of the average case, relative to the weights. {_by_scaling('average_radius')}"
    )
    worst_radius: Number | None = Field(None, description=f"ξ of the worst case. {_by_scaling('worst_radius')}")
    preset: Annotated[Preset, one_of(Preset)] = Field("fast", description="fast, paper or thorough.")
    sweeps: int | None = Field(
        None, ge=1, le=1000, description="Of the sample, each with new draws of ν. Default: the preset's."
    )
    monte_carlo_error: float | None = Field(
        None, gt=0, description="Draw until the average case's Monte Carlo error is this small, or `max_sweeps` end."
    )
    max_sweeps: int = Field(
        30, ge=1, le=1000, description="The budget of `monte_carlo_error`, in sweeps of the sample."
    )
    epsilons: Numbers = Field((), description="Also measure robust loss and error at each of these.")
    average_radii: Numbers = Field((), description="Also measure average-case flatness at each of these.")
    worst_radii: Numbers = Field((), description="Also measure worst-case flatness at each of these.")

    def _all_epsilons(self) -> tuple[float, ...]:
        return (self.epsilon or 0, *self.epsilons)

    def without_flatness(self, **changes: object) -> Self:
        """For the errors and losses alone."""
        return self.changed(measures=["robust_loss"], epsilons=(), average_radii=(), worst_radii=(), **changes)

    def resolved(self, available: int, usual_epsilon: float | None = None) -> "ResolvedSettings":
        radii = {name: usual for name, usual in usual_radii(self.scaling).items() if getattr(self, name) is None}
        return ResolvedSettings.parse(self._filled(available, usual_epsilon, DEFAULT_EXAMPLES) | radii)


class ResolvedSettings(ResolvedOptions, Settings):
    """The options of a measurement, with every default filled in."""

    average_radius: Number
    worst_radius: Number


class LandscapeSettings(Options):
    """The options of a landscape: the loss along a line, or over a plane, through the weights."""

    direction: Annotated[Direction, one_of(Direction)] = Field("random", description="random, adversarial or hessian.")
    length: Number | None = Field(
        None,
        description="Relative to the weights. Default: 0.025 if adversarial, else the average case's usual radius.",
    )
    directions: int = Field(10, ge=1, le=100, description="Random ones are averaged; the highest adversarial counts.")
    points: int | None = Field(
        None, ge=3, le=201, description="An odd number per axis. Default: 51, or 15 for a surface."
    )
    surface: bool = Field(False, description="Span a plane: one `direction` against a random one.")

    @model_validator(mode="after")
    def _has_a_centre(self) -> Self:
        if self.points is not None and self.points % 2 == 0:
            raise ValueError("`points` must be odd, so that the model's own weights are one of them.")
        return self

    def resolved(self, available: int, usual_epsilon: float | None = None) -> "ResolvedLandscapeSettings":
        usual_length = 0.025 if self.direction == "adversarial" else SCALINGS[self.scaling].average_radius
        return ResolvedLandscapeSettings.parse(
            dict(
                self._filled(available, usual_epsilon, 128),
                length=usual_length if self.length is None else self.length,
                points=self.points or (15 if self.surface else 51),
                directions=1 if self.surface or self.direction == "hessian" else self.directions,
            )
        )


class ResolvedLandscapeSettings(ResolvedOptions, LandscapeSettings):
    """The options of a landscape, with every default filled in."""

    length: Number
    points: int = Field(ge=3, le=201)
