"""The presets: two efforts for the one search, and the published protocol. Step sizes are in units of ε."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from flatness.schema.settings import Preset, ResolvedLandscapeSettings, ResolvedSettings

NOISE = 0.06  # on the weights, relative to each layer's length


@dataclass(frozen=True)
class Run:
    """One run of projected gradient ascent on δ."""

    sizes: tuple[float, ...]
    momentum: float = 0.3
    noise: float = 0.0  # on the weights, for the first step's gradient. It fades to nothing before the last steps.
    blurs: bool = False  # the images, and lets them leave the ball, as far as the threat asks. Both fade likewise.
    scored_starts: int = 0  # how many of the points that steps start from count too, beside the last point

    @property
    def passes(self) -> float:
        return len(self.sizes) + 0.5


def run_of(steps: int) -> Run:
    """Steps shrink from over ε. A long run has the time to find its way under noise, which hides small maxima."""
    if steps == 1:
        return Run((1.0,))
    return Run(tuple(np.linspace(1.4, max(1.5 / steps, 0.05), steps).tolist()), noise=NOISE * (steps > 8), blurs=True)


def following(steps_to_the_end: int) -> Run:
    """The run at each point of a landscape. The further its neighbour is, the longer. Two steps fall short."""
    steps = min(max(round(75 / steps_to_the_end), 3), 10)
    return Run(tuple(np.linspace(1, 0.2, steps).tolist()), scored_starts=1)


@dataclass(frozen=True)
class Effort:
    """The search goes on while a gradient pass of the whole sample adds `tolerance` of the robust loss."""

    tolerance: float
    notable: float  # the share of the loss that a kind of run must have added, to be used on further questions
    longest: int  # steps of a run, beyond which only a few examples are tried
    rivals: int = 0  # classes that each example gets a long run against, whether or not that pays
    sweeps: int = 1  # of the average case
    ascents: int = 1  # of the worst case, each from another class

    def finer(self, times: float) -> Self:
        return replace(self, tolerance=self.tolerance / times, notable=self.notable / times)


@dataclass(frozen=True)
class Protocol:
    """Stutz et al. (2021), as their code has it. Each figure is the best, or the mean, of ten such runs."""

    run: Run = Run((0.007 / (8 / 255),) * 20, momentum=0, scored_starts=20)
    restarts: int = 10
    sweeps: int = 10
    minibatch: int = 128
    weight_step: float = 0.01


FAST = Effort(tolerance=1.5e-3, notable=0.015, longest=20)
PRESETS: dict[Preset, Effort | Protocol] = {
    "fast": FAST,
    "thorough": Effort(tolerance=4e-5, notable=0, longest=60, rivals=9, sweeps=8, ascents=3),
    "paper": Protocol(),
}


class Passes(NamedTuple):
    """Gradient passes an example, roughly. The search adapts, so these are between a smooth and a rugged model's."""

    robust_loss: float
    average_sweep: float
    worst_case: float


LIKELY_PASSES: dict[Preset, Passes] = {
    "fast": Passes(25, 12, 25),
    "thorough": Passes(300, 30, 500),
    "paper": Passes(205, 20.5, 307.5),
}


def sweeps_of(settings: ResolvedSettings) -> int:
    """One draw that all examples share would show no spread."""
    return max(settings.sweeps or PRESETS[settings.preset].sweeps, 2 if settings.preset == "paper" else 1)


def likely_passes(settings: ResolvedSettings | ResolvedLandscapeSettings) -> float:
    """Gradient passes per example, roughly, as far as they can be told without the model."""
    if isinstance(settings, ResolvedLandscapeSettings):
        points = settings.points * (settings.points if settings.surface else 1)
        return settings.directions * points * (following(settings.points // 2).passes + 0.5)
    passes = LIKELY_PASSES[settings.preset]
    sweeps = max(sweeps_of(settings), settings.max_sweeps if settings.monte_carlo_error else 1)
    return (
        (1 + len(settings.epsilons)) * passes.robust_loss
        + (1 + len(settings.average_radii)) * passes.average_sweep * sweeps
        + (1 + len(settings.worst_radii)) * passes.worst_case
    )
