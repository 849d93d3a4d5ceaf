"""What a measure is given, and what it gives back."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, Protocol, Self

from flatness.engine.search.balls import WeightBall, ball_of
from flatness.engine.search.points import Points
from flatness.inputs.datasets.split import Array
from flatness.presets import PRESETS, Effort
from flatness.presets import Protocol as Published
from flatness.schema.settings import ResolvedSettings


@dataclass(frozen=True)
class Subject:
    """`reference` holds the objective, and each example's worst point under the model's own weights."""

    reference: Points
    settings: ResolvedSettings
    expect: Callable[[float], None] = lambda passes: None  # hears when a measure will take longer than it said

    @property
    def preset(self) -> Effort | Published:
        return PRESETS[self.settings.preset]

    def ball(self, radius: float) -> WeightBall:
        runner = self.reference.objective.runner
        return ball_of(self.settings.scaling, runner.weights, runner.layers, radius)

    def changed(self, **settings: object) -> Self:
        return replace(self, settings=self.settings.changed(**settings))


@dataclass(frozen=True)
class Measured:
    figure: Any  # for the measure's field of the result
    per_example: Mapping[str, Array] = field(default_factory=dict)
    tensors: Mapping[str, Any] = field(default_factory=dict)  # for fields of `Tensors`, if the objective keeps points


class Measure(Protocol):
    """A module of this package that has the name of a field of `Measures`."""

    def measure(self, subject: Subject) -> Measured: ...

    def passes(self, subject: Subject) -> float:
        """Gradient passes an example, roughly, for the progress bar."""


def measure_named(name: str) -> Measure:
    return import_module(f"{__package__}.{name}")
