"""A measurement: the robust loss, and then whichever measures were asked for, all from that one search."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.devices import Device
from flatness.engine.jobs.experiment import Experiment, run_experiment
from flatness.engine.jobs.pictures import pictures
from flatness.engine.measures.robust_loss import robust_loss
from flatness.engine.measures.subject import Measured, Subject, measure_named
from flatness.engine.model.loading import Model
from flatness.engine.search.objective import exported
from flatness.engine.search.points import Judged
from flatness.errors import printable
from flatness.inputs.datasets.split import Sample, Split
from flatness.presets import LIKELY_PASSES, likely_passes
from flatness.schema.figures import AverageFlatness, ClassFigures, CurvePoint, Estimate, LossSplit, Searched
from flatness.schema.results import Gain, Measurement, OnProgress, PerExample
from flatness.schema.settings import ResolvedSettings
from flatness.schema.tensors import Tensors
from flatness.statistics import Mean, share


def measure_split(
    model: Model,
    split: Split,
    settings: ResolvedSettings,
    *,
    keep_points: bool = False,
    device: Device = None,
    on_progress: OnProgress | None = None,
    without: Collection[Gain] = (),
) -> Measurement:
    return run_experiment(
        partial(_measurement, settings, keep_points),
        model,
        split,
        # The protocol is in float32 throughout.
        settings.changed(precision="float32") if settings.preset == "paper" else settings,
        moves_weights=len(settings.measures) > 1 or bool(settings.average_radii or settings.worst_radii),
        device=device,
        on_progress=on_progress,
        without=without,
    )


class _Stage(NamedTuple):
    field: str  # of the result
    passes: float
    work: Callable[[], Measured]


def _measurement(settings: ResolvedSettings, keep_points: bool, experiment: Experiment) -> Measurement:
    experiment.objective = replace(experiment.objective, keeps_points=True) if keep_points else experiment.objective
    settings, meter, sample = experiment.settled(settings), experiment.meter, experiment.sample
    meter.plan(likely_passes(settings))
    reference, evidence = experiment.robust_loss(settings.preset)
    found: dict[str, Measured] = {}
    stages = list(_stages(Subject(reference, settings, meter.expect), found))
    meter.expect_later(sum(stage.passes for stage in stages))
    for stage in stages:
        with meter.stage(stage.field.replace("_", " "), stage.passes):
            found[stage.field] = stage.work()
    robust, clean = reference.judged(), reference.judged_clean
    for measured in found.values():  # a later stage may have raised the robust loss that these rest on
        for figure in measured.figure if isinstance(measured.figure, list) else [measured.figure]:
            if isinstance(figure, AverageFlatness):
                figure.perturbed_loss = robust.mean_loss + figure.value
    columns: dict[str, Any] = {
        "index": sample.positions,
        "label": sample.labels,
        "clean_loss": clean.losses,
        "clean_error": clean.errors,
        "robust_loss": robust.losses,
        "robust_error": robust.errors,
        **{name: values for measured in found.values() for name, values in measured.per_example.items()},
    }
    by_outcome = {"correct": robust.losses[robust.errors <= 0.5], "wrong": robust.losses[robust.errors > 0.5]}
    measurement = Measurement(
        clean_loss=_loss(clean.losses),
        clean_error=share(clean.errors.tolist()),
        robust_loss=Searched(**dict(_loss(robust.losses)), shortfall=reference.shortfall),
        robust_error=share(robust.errors.tolist()),
        robust_loss_split=LossSplit(
            **{name: _loss(part) if len(part) > 1 else None for name, part in by_outcome.items()}
        ),
        **{name: measured.figure for name, measured in found.items()},
        per_class=list(_per_class(sample, clean, robust)),
        evidence=evidence,
        settings=settings,
        per_example=PerExample(
            **{name: values.tolist() for name, values in columns.items()},
            file=[*map(printable, sample.names.files)] or None,
            class_name=[*map(sample.names.of_class, sample.labels.tolist())] if sample.names.classes else None,
        ),
        pictures=pictures(reference, sample),
        provenance=experiment.provenance(),
        cost=experiment.cost(),
    )
    if measurement.saturated:
        measurement.usable_epsilon = experiment.lower_epsilon()
        measurement.cost = experiment.cost()
    tensors = {name: value for measured in found.values() for name, value in measured.tensors.items()}
    return measurement.with_tensors(Tensors(exported(reference.points), **tensors) if keep_points else None)


def _per_class(sample: Sample, clean: Judged, robust: Judged) -> Iterator[ClassFigures]:
    clean_fooled, fooled, losses = (each.cpu() for each in (clean.errors, robust.errors, robust.losses))
    for label in np.unique(sample.labels).tolist():
        rows = torch.from_numpy(np.flatnonzero(sample.labels == label))
        yield ClassFigures(
            label=label,
            name=sample.names.of_class(label),
            examples=len(rows),
            clean_error=share(clean_fooled[rows].tolist()),
            robust_error=share(fooled[rows].tolist()),
            robust_loss=_loss(losses[rows]) if len(rows) > 1 else None,
        )


def _stages(subject: Subject, found: dict[str, Measured]) -> Iterator[_Stage]:
    """`found` will hold what the stages before each have given."""
    settings = subject.settings
    for name in settings.measures[1:]:
        yield _Stage(name, measure_named(name).passes(subject), partial(measure_named(name).measure, subject))
    for case, radii in (("average", settings.average_radii), ("worst", settings.worst_radii)):
        if radii:
            passes = len(radii) * measure_named(f"{case}_flatness").passes(subject)
            yield _Stage(f"{case}_sweep", passes, partial(_sweep, subject, case, radii, found))
    if settings.epsilons:  # last, as the other stages may yet raise the robust loss
        passes = len(settings.epsilons) * LIKELY_PASSES[settings.preset].robust_loss
        yield _Stage("robustness_curve", passes, partial(_curve, subject))


def _sweep(subject: Subject, case: str, radii: tuple[float, ...], found: dict[str, Measured]) -> Measured:
    def at(radius: float) -> Measured:
        known = found.get(f"{case}_flatness")
        if known and known.figure.radius == radius:
            return known
        return measure_named(f"{case}_flatness").measure(subject.changed(**{f"{case}_radius": radius}))

    return Measured([at(radius).figure for radius in radii])


def _curve(subject: Subject) -> Measured:
    """A point found within one ε is also within every larger one, so only a random model's draws make it fall."""
    main = subject.reference
    curve, worst = [], main.judged_clean
    for epsilon in subject.settings.epsilons:
        if epsilon == subject.settings.epsilon:
            worst = main.judged()
        else:
            reference = robust_loss(main.objective.within(epsilon), subject.preset)
            if epsilon < subject.settings.epsilon:
                main.score(reference.points)
                main.fooled |= reference.fooled
            else:
                worst = worst.or_higher(main.judged())
            worst = worst.or_higher(reference.judged())
        curve.append(
            CurvePoint(epsilon=epsilon, robust_loss=_loss(worst.losses), robust_error=share(worst.errors.tolist()))
        )
    return Measured(curve)


def _loss(values: Tensor) -> Estimate:
    estimate = Mean.of(values.tolist()).estimate()
    return estimate.model_copy(update={"low": max(estimate.low, 0)})
