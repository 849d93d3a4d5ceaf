"""The options as keywords of the library's and the client's functions, so that an editor and `help` show them.

A type checker cannot see pydantic's fields through `**options`, so they are named again here. A test compares the two.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.schema.settings import Normalization, Options

Function = TypeVar("Function", bound=Callable[..., object])
Number = float | str  # such as "8/255"
Size = int | Sequence[int] | str  # such as "160x224"
Numbers = Sequence[Number] | Number


class SharedKeywords(TypedDict, total=False):
    architecture: str | None
    weights_key: str | None
    split: str
    examples: int | None
    held_out: bool
    norm: str
    epsilon: Number | None
    auto_epsilon: bool
    loss: str
    scaling: str
    seed: int
    normalize: Normalization | Mapping[str, Numbers] | tuple[Any, Any] | str | None
    output: str | int | None
    temperature: float
    allow_chance: bool
    randomised: bool
    precision: str
    classes: Sequence[str] | str | os.PathLike[str] | None
    fixed_layers: Sequence[str] | str
    resize: Size | None
    crop: Size | None
    interpolation: str
    centring: str
    keeps_fitted: bool
    channels: int | None


class MeasureKeywords(SharedKeywords, total=False):
    measures: Sequence[str] | str
    average_radius: Number | None
    worst_radius: Number | None
    preset: str
    sweeps: int | None
    monte_carlo_error: float | None
    max_sweeps: int
    epsilons: Numbers
    average_radii: Numbers
    worst_radii: Numbers


class LandscapeKeywords(SharedKeywords, total=False):
    direction: str
    length: Number | None
    directions: int
    points: int | None
    surface: bool


def showing(settings: type[Options]) -> Callable[[Function], Function]:
    """In a function's signature, put each option with its default in the place of `**options`."""

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        fields = settings.model_fields | Decoding.model_fields | Building.model_fields
        added = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=f.default) for name, f in fields.items()
        ]
        function.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        return function

    return decorate
