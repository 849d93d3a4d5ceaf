"""The presets. Step sizes are in units of ε. docs/speed.md gives the reasons for the numbers."""

from dataclasses import dataclass, replace

import numpy as np

from flatness.schema.settings import LandscapeSettings, Preset, ResolvedLandscapeSettings, Settings


@dataclass(frozen=True)
class Run:
    """One run of projected gradient ascent on δ."""

    sizes: tuple[float, ...]
    momentum: float = 0.3
    random_start: bool = False
    every_iterate: bool = False  # the best iterate counts, not the last. This needs a float32 search.

    @property
    def passes(self) -> float:
        return len(self.sizes) + 0.5


@dataclass(frozen=True)
class Waves:
    """Runs on the `share` of the sample that has most to gain, while they raise the loss by `tolerance` of itself."""

    run: Run
    share: float
    most: int
    tolerance: float


@dataclass(frozen=True)
class ReferenceSchedule:
    """The search for the robust loss, in the order of its stages."""

    starts: tuple[Run, ...]
    targeted: Waves | None = None
    refine: Run = Run(())  # from each example's best point
    polish: Waves | None = None
    breaking: tuple[Run, ...] = ()  # against each rival class, on examples that are not yet misclassified
    breaking_share: float = 0.0  # runs per example. Under 1, they go to the examples nearest to breaking.
    queries: int = 0  # without gradients, on those same examples

    @property
    def passes(self) -> float:
        """A guess, for the progress bar."""
        waves = sum(stage.run.passes * stage.share * stage.most / 3 for stage in (self.targeted, self.polish) if stage)
        breaking = self.breaking_share * sum(run.passes for run in self.breaking) + self.queries / 2
        return sum(run.passes for run in (*self.starts, self.refine)) + waves + breaking / 2


@dataclass(frozen=True)
class AverageSchedule:
    run: Run
    sweeps: int
    shared_draws: bool = False  # by all examples, and not by a small group
    controls: int = 0  # further draws per group, under which only the reference's points are scored
    pooled: bool = True  # every point is scored both with ν and without

    @property
    def passes(self) -> float:
        return self.sweeps * (self.run.passes + self.controls / 2 + 1.5 * self.pooled)


@dataclass(frozen=True)
class WorstSchedule:
    """Joint ascent: `first`, and then `further` while the last sweep raised the loss by `tolerance` of itself."""

    first: Run
    minibatch: int | None = None  # examples between two moves of ν. By default it grows with the sample.
    restarts: int = 1
    further: Run = Run(())
    most_further: int = 0
    tolerance: float = 0.0
    weight_step: float | None = None  # relative to the weights. None goes straight to the ball's edge.
    memory: float = 0.0  # how much of the running gradient outlasts a sweep
    from_reference: Run | None = None  # a second ascent, from the reference's points
    pooled: bool = True

    @property
    def passes(self) -> float:
        return 1.5 * self.restarts * (self.first.passes + (self.from_reference.passes if self.from_reference else 0))


@dataclass(frozen=True)
class Schedule:
    reference: ReferenceSchedule
    average: AverageSchedule
    worst: WorstSchedule


def decaying(first: float, last: float, steps: int, *, random_start: bool = False) -> Run:
    return Run(tuple(np.linspace(first, last, steps).tolist()), random_start=random_start)


PGD_20 = Run((0.007 / (8 / 255),) * 20, momentum=0, random_start=True, every_iterate=True)
PAPER = Schedule(
    ReferenceSchedule(starts=(PGD_20,) * 10),
    AverageSchedule(PGD_20, sweeps=10, shared_draws=True, pooled=False),
    WorstSchedule(PGD_20, minibatch=128, restarts=10, weight_step=0.01, pooled=False),
)

GLANCE = Run((1.0,))
FAST = Schedule(
    ReferenceSchedule(
        starts=(GLANCE,),
        targeted=Waves(GLANCE, share=0.5, most=18, tolerance=0.001),
        refine=decaying(1.2, 0.12, 7),
        polish=Waves(decaying(1.2, 0.1, 12), share=0.125, most=7, tolerance=0.002),
        breaking=(decaying(1.5, 0.1, 10),),
        breaking_share=0.0625,
    ),
    AverageSchedule(decaying(1.8, 0.25, 7), sweeps=1, controls=2),
    WorstSchedule(
        decaying(1.8, 0.15, 7),
        further=decaying(1.2, 0.2, 4),
        most_further=2,
        tolerance=0.035,
        memory=0.25,
        from_reference=decaying(0.5, 0.2, 2),
    ),
)

THOROUGH = Schedule(
    ReferenceSchedule(
        starts=(GLANCE, decaying(2, 0.1, 10, random_start=True)),
        targeted=Waves(decaying(1.5, 0.3, 5), share=1, most=9, tolerance=0),
        refine=decaying(1.5, 0.05, 20),
        polish=Waves(decaying(1.5, 0.05, 20), share=0.5, most=8, tolerance=0.0005),
        breaking=(decaying(2, 0.05, 20), decaying(2, 0.02, 50, random_start=True)),
        breaking_share=9,
        queries=400,
    ),
    AverageSchedule(decaying(2, 0.1, 20), sweeps=2, controls=4),
    replace(
        FAST.worst,
        first=decaying(1.5, 0.1, 16),
        further=decaying(1, 0.1, 8),
        from_reference=decaying(0.8, 0.1, 8),
        most_further=8,
        tolerance=0.002,
    ),
)


def following(steps_to_the_end: int) -> Run:
    """The run at each point of a landscape. The further its neighbour is, the longer it must be."""
    return decaying(1, 0.2, min(max(round(75 / steps_to_the_end), 3), 10))


SCHEDULES: dict[Preset, Schedule] = {"fast": FAST, "paper": PAPER, "thorough": THOROUGH}


def schedule_of(settings: Settings) -> Schedule:
    preset = SCHEDULES[settings.preset]
    least = 2 if preset.average.shared_draws else 1  # one shared draw would show no spread
    return replace(preset, average=replace(preset.average, sweeps=max(settings.sweeps or preset.average.sweeps, least)))


def likely_passes(settings: Settings | ResolvedLandscapeSettings) -> float:
    """Gradient passes per example, roughly, as far as they can be told without the model."""
    if isinstance(settings, LandscapeSettings):
        points = settings.points
        return (
            settings.directions * points * (points if settings.surface else 1) * (following(points // 2).passes + 0.5)
        )
    schedule = schedule_of(settings)
    more = max(settings.max_sweeps / schedule.average.sweeps, 1) if settings.monte_carlo_error else 1
    return (
        (1 + len(settings.epsilons)) * schedule.reference.passes
        + (1 + len(settings.average_radii)) * schedule.average.passes * more
        + (1 + len(settings.worst_radii)) * schedule.worst.passes
    )
