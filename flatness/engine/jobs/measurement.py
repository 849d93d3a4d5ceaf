"""A measurement: the reference search, and then whichever measures were asked for, all from that one search."""

from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatness.engine.jobs.experiment import Experiment, conduct
from flatness.engine.jobs.pictures import pictures
from flatness.engine.measures.average import AverageCase, average_case
from flatness.engine.measures.hessian import HESSIAN_PASSES, hessian
from flatness.engine.measures.worst import WorstCase, worst_case
from flatness.engine.model.loading import Model
from flatness.engine.search.problem import cross_entropy
from flatness.engine.search.reference import Reference
from flatness.inputs.datasets.split import Array, Split
from flatness.presets import schedule_of
from flatness.schema.figures import (
    CleanFlatness,
    CurvePoint,
    Estimate,
    LayerFlatness,
    LossSplit,
)
from flatness.schema.results import Gain, Measurement, OnProgress, PerExample
from flatness.schema.settings import ResolvedSettings
from flatness.statistics import Mean, share


def measure_split(
    model: Model,
    split: Split,
    settings: ResolvedSettings,
    *,
    device: str | torch.device | None = None,
    on_progress: OnProgress | None = None,
    without: Collection[Gain] = (),
) -> Measurement:
    """`settings` must be resolved against `split`."""
    return conduct(
        lambda experiment: _Measuring(experiment, settings).run(),
        model,
        split,
        # The protocol keeps its best iterate, so each one is a score.
        settings.changed(precision="float32") if settings.preset == "paper" else settings,
        moves_weights=len(settings.measures) > 1 or bool(settings.average_radii or settings.worst_radii),
        device=device,
        on_progress=on_progress,
    )


class _Stage(NamedTuple):
    field: str  # of the result
    passes: float
    work: Callable[[], Any]


class _Measuring:
    def __init__(self, experiment: Experiment, settings: ResolvedSettings) -> None:
        self._experiment, self._settings, self._schedule = experiment, settings, schedule_of(settings)
        self._average_cases: dict[float, AverageCase] = {}
        self._worst_cases: dict[float, WorstCase] = {}

    def run(self) -> Measurement:
        experiment, stages = self._experiment, self._stages()
        experiment.tracker.plan(self._schedule.reference.passes + sum(stage.passes for stage in stages))
        self._reference, evidence = experiment.robust_loss(self._schedule.reference)
        figures = {}
        for stage in stages:
            with experiment.tracker.stage(stage.field.replace("_", " "), stage.passes):
                figures[stage.field] = stage.work()
        values = self._per_example()
        losses, fooled = _array(self._reference.losses), _array(self._reference.fooled)
        return Measurement(
            clean_loss=_loss(values.clean_loss),
            clean_error=share(values.clean_error),
            robust_loss=_loss(losses),
            robust_error=share(fooled),
            robust_loss_split=LossSplit(
                **{name: _loss(part) if len(part) > 1 else None for name, part in _by_outcome(losses, fooled)}
            ),
            **figures,
            evidence=evidence,
            settings=self._settings,
            per_example=values,
            pictures=pictures(self._reference, experiment.sample),
            provenance=experiment.provenance(),
            cost=experiment.cost(),
        )

    def _stages(self) -> list[_Stage]:
        settings, schedule = self._settings, self._schedule
        average, worst = schedule.average.passes, schedule.worst.passes
        layers = len(self._experiment.problem.runner.layers.names)
        measures = [
            _Stage("average_flatness", average, lambda: self._average(settings.average_radius).figure),
            _Stage("worst_flatness", worst, lambda: self._worst(settings.worst_radius).figure),
            _Stage("clean_flatness", average / 3 + worst, self._clean_flatness),
            _Stage("layer_flatness", layers * (average + worst), self._layer_flatness),
            _Stage("hessian", HESSIAN_PASSES, lambda: hessian(self._experiment.problem)),
        ]
        sweeps = [
            _Stage("robustness_curve", len(settings.epsilons) * schedule.reference.passes, self._curve),
            _Stage(
                "average_sweep",
                len(settings.average_radii) * average,
                lambda: [self._average(radius).figure for radius in settings.average_radii],
            ),
            _Stage(
                "worst_sweep",
                len(settings.worst_radii) * worst,
                lambda: [self._worst(radius).figure for radius in settings.worst_radii],
            ),
        ]
        return [stage for stage in measures if stage.field in settings.measures] + [s for s in sweeps if s.passes]

    def _average(self, radius: float) -> AverageCase:
        if radius not in self._average_cases:
            self._average_cases[radius] = self._average_from(self._reference, radius)
        return self._average_cases[radius]

    def _average_from(self, reference: Reference, radius: float) -> AverageCase:
        schedule, settings, experiment = self._schedule.average, self._settings, self._experiment
        return average_case(
            reference,
            experiment.ball(radius),
            radius,
            schedule,
            settings.monte_carlo_error,
            settings.max_sweeps,
            lambda sweeps: experiment.tracker.expect(schedule.passes * sweeps / schedule.sweeps),
        )

    def _worst(self, radius: float) -> WorstCase:
        if radius not in self._worst_cases:
            ball = self._experiment.ball(radius)
            self._worst_cases[radius] = worst_case(self._reference, ball, radius, self._schedule.worst)
        return self._worst_cases[radius]

    def _reference_at(self, epsilon: float) -> Reference:
        problem = self._experiment.problem
        return Reference(replace(problem, threat=replace(problem.threat, epsilon=epsilon)))

    def _clean_flatness(self) -> CleanFlatness:
        clean, radius = self._reference_at(0), self._settings.worst_radius
        return CleanFlatness(
            average=self._average_from(clean, self._settings.average_radius).figure,
            worst=worst_case(clean, self._experiment.ball(radius), radius, self._schedule.worst).figure,
        )

    def _layer_flatness(self) -> list[LayerFlatness]:
        layers, schedule, ball = self._experiment.problem.runner.layers, self._schedule, self._experiment.ball
        average, worst = self._settings.average_radius, self._settings.worst_radius
        return [
            LayerFlatness(
                layer=name,
                parameters=size,
                average=average_case(self._reference, ball(average).only(layer), average, schedule.average).figure,
                worst=worst_case(self._reference, ball(worst).only(layer), worst, schedule.worst).figure,
            )
            for layer, (name, size) in enumerate(zip(layers.names, layers.sizes, strict=True))
        ]

    def _curve(self) -> list[CurvePoint]:
        """A point found within one ε is also within every larger one, so the curve cannot fall."""
        curve, losses, fooled = [], torch.zeros_like(self._reference.losses), self._reference.clean_fooled
        for epsilon in self._settings.epsilons:
            reference = self._reference
            if epsilon != self._settings.epsilon:
                reference = self._reference_at(epsilon)
                reference.search(self._schedule.reference)
            losses, fooled = losses.maximum(reference.losses), fooled | reference.fooled
            curve.append(
                CurvePoint(epsilon=epsilon, robust_loss=_loss(_array(losses)), robust_error=share(_array(fooled)))
            )
        return curve

    def _per_example(self) -> PerExample:
        reference, sample, settings = self._reference, self._experiment.sample, self._settings
        columns: dict[str, Any] = {
            "index": sample.positions,
            "label": sample.labels,
            "clean_loss": cross_entropy(reference.clean_margins),
            "clean_error": reference.clean_fooled,
            "robust_loss": reference.losses,
            "robust_error": reference.fooled,
        }
        if "average_flatness" in settings.measures:
            _, rises, groups, by_draw = self._average(settings.average_radius)
            columns |= {"average_flatness": rises, "draw_group": groups, "average_flatness_by_draw": by_draw}
        if "worst_flatness" in settings.measures:
            columns["worst_flatness"] = self._worst(settings.worst_radius).rises
        return PerExample(**{name: values.tolist() for name, values in columns.items() if values is not None})


def _array(values: Tensor) -> Array:
    return values.cpu().numpy()


def _by_outcome(losses: Array, fooled: Array) -> list[tuple[str, Array]]:
    return [("correct", losses[~fooled]), ("wrong", losses[fooled])]


def _loss(values: Array | list[float]) -> Estimate:
    estimate = Mean.of(values).estimate()
    return estimate.model_copy(update={"low": max(estimate.low, 0)})
