"""The robust and the clean loss along a line through the weights, or over a plane."""

from collections.abc import Collection
from functools import partial

import numpy as np
from torch import Tensor

from flatness.engine.devices import Device
from flatness.engine.jobs.experiment import Experiment, run_experiment
from flatness.engine.measures.hessian import LARGEST_RESIDUAL, eigenvalue_steps
from flatness.engine.measures.spectrum import top_eigenvector
from flatness.engine.model.loading import Model
from flatness.engine.search.balls import ball_of
from flatness.engine.search.points import Points
from flatness.engine.search.walks import Walks
from flatness.engine.search.worst import ascended
from flatness.inputs.datasets.split import Split
from flatness.presets import FAST, LIKELY_PASSES, likely_passes
from flatness.schema.results import Gain, Landscape, OnProgress, Surface, is_saturated
from flatness.schema.settings import Direction, ResolvedLandscapeSettings


def landscape_of_split(
    model: Model,
    split: Split,
    settings: ResolvedLandscapeSettings,
    *,
    device: Device = None,
    on_progress: OnProgress | None = None,
    without: Collection[Gain] = (),
) -> Landscape:
    work = partial(_survey, settings)
    return run_experiment(
        work, model, split, settings, moves_weights=True, device=device, on_progress=on_progress, without=without
    )


def _survey(settings: ResolvedLandscapeSettings, experiment: Experiment) -> Landscape:
    settings = experiment.settled(settings)
    half, passes = settings.points // 2, likely_passes(settings)
    experiment.meter.plan(LIKELY_PASSES["fast"].robust_loss + passes)
    reference, evidence = experiment.robust_loss("fast")
    walks, direction = Walks(reference, half, settings.length), partial(_direction, reference, settings)
    surface, errors = None, None
    with experiment.meter.stage("landscape", passes):
        if settings.surface:
            grid = walks.plane(direction(settings.direction, 0), direction("random", 1))
            line, surface = grid[:, half], Surface(losses=grid[..., 0].tolist(), clean_losses=grid[..., 1].tolist())
        else:
            lines = np.array([walks.line(direction(settings.direction, n)) for n in range(settings.directions)])
            line = lines.max(0) if settings.direction == "adversarial" else lines.mean(0)
            if settings.direction == "random" and len(lines) > 1:
                errors = (lines[..., 0].std(0, ddof=1) / len(lines) ** 0.5).tolist()
    saturated = is_saturated(
        *(float(each.errors.float().mean()) for each in (reference.judged_clean, reference.judged()))
    )
    return Landscape(
        steps=(np.arange(-half, half + 1) / half).tolist(),
        losses=line[:, 0].tolist(),
        clean_losses=line[:, 1].tolist(),
        standard_errors=errors,
        surface=surface,
        saturated=saturated,
        usable_epsilon=experiment.lower_epsilon() if saturated else None,
        evidence=evidence,
        settings=settings,
        provenance=experiment.provenance(),
        cost=experiment.cost(),
    )


def _direction(reference: Points, settings: ResolvedLandscapeSettings, kind: Direction, number: int) -> Tensor:
    objective = reference.objective
    ball = ball_of(settings.scaling, objective.runner.weights, objective.runner.layers, settings.length)
    if kind == "random":
        return ball.draw(objective.normals("landscape", number))
    if kind == "hessian":
        return ball.edge(top_eigenvector(eigenvalue_steps(objective), LARGEST_RESIDUAL))
    return ascended(reference, ball, FAST, number)
