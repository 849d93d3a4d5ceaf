"""The robust and the clean loss along a line through the weights, or over a plane."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.devices import Device
from flatness.engine.jobs.experiment import Experiment, run_experiment
from flatness.engine.measures.hessian import LARGEST_RESIDUAL, eigenvalue_steps
from flatness.engine.measures.spectrum import top_eigenvector
from flatness.engine.model.loading import Model
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import climb
from flatness.engine.search.balls import ball_of
from flatness.engine.search.joint import JointAscent
from flatness.engine.search.objective import Objective, joined, rows_of
from flatness.engine.search.rise import finite
from flatness.inputs.datasets.split import Array, Split
from flatness.presets import FAST, following, likely_passes
from flatness.schema.results import Gain, Landscape, OnProgress, Surface
from flatness.schema.settings import Direction, ResolvedLandscapeSettings


class Spot(NamedTuple):
    """One place in the landscape."""

    weights: Tensor
    points: Tensor
    losses: Array  # robust, clean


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
    objective, half = experiment.objective, settings.points // 2
    passes = likely_passes(settings)
    experiment.tracker.plan(FAST.reference.passes + passes)
    reference, evidence = experiment.robust_loss(FAST.reference)
    centre = Spot(
        objective.runner.weights, reference.points, _means(objective, reference.margins, reference.clean_margins, 0)
    )
    walk = partial(_line, objective, half, settings.length)
    surface, errors = None, None
    with experiment.tracker.stage("landscape", passes):
        directions = (_direction(objective, settings, settings.direction, n) for n in range(settings.directions))
        if settings.surface:
            across = _direction(objective, settings, "random", 1)
            rows = {step: _in_order(walk(spot, across)) for step, spot in walk(centre, next(directions))}
            grid = np.array([rows[step] for step in sorted(rows)])
            line, surface = grid[:, half], Surface(losses=grid[..., 0].tolist(), clean_losses=grid[..., 1].tolist())
        else:
            lines = np.array([_in_order(walk(centre, direction)) for direction in directions])
            line = lines.max(0) if settings.direction == "adversarial" else lines.mean(0)
            if settings.direction == "random" and len(lines) > 1:
                errors = (lines[..., 0].std(0, ddof=1) / len(lines) ** 0.5).tolist()
    return Landscape(
        steps=(np.arange(-half, half + 1) / half).tolist(),
        losses=line[:, 0].tolist(),
        clean_losses=line[:, 1].tolist(),
        standard_errors=errors,
        surface=surface,
        evidence=evidence,
        settings=settings,
        provenance=experiment.provenance(),
        cost=experiment.cost(),
    )


def _line(
    objective: Objective, half: int, length: float, centre: Spot, direction: Tensor
) -> Iterator[tuple[int, Spot]]:
    """Walk outwards both ways. Each search starts where its neighbour's ended."""
    run = following(half)

    def search(model: Passes, start: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        reached = climb(objective, model, rows, rows_of(start, rows), run)
        clean = objective.margins(model.logits(objective.images(rows)), rows)
        return reached.points, reached.margins.maximum(clean), clean

    yield 0, centre
    for side in (-1, 1):
        spot = centre
        for step in range(side, side * (half + 1), side):
            weights = centre.weights + direction * (step / half)
            points, robust, clean = joined(
                objective.batches(partial(search, objective.runner.at(weights), spot.points))
            )
            spot = Spot(weights, points, _means(objective, robust, clean, length))
            yield step, spot


def _in_order(line: Iterator[tuple[int, Spot]]) -> Array:
    losses = {step: spot.losses for step, spot in line}
    return np.array([losses[step] for step in sorted(losses)])


def _means(objective: Objective, robust: Tensor, clean: Tensor, length: float) -> Array:
    return np.asarray(finite(objective.loss.of_margins(torch.stack([robust, clean])), length).mean(1))


def _direction(objective: Objective, settings: ResolvedLandscapeSettings, kind: Direction, number: int) -> Tensor:
    ball = ball_of(settings.scaling, objective.runner.weights, objective.runner.layers, settings.length)
    if kind == "random":
        return ball.draw(objective.seed_for("landscape", number))
    if kind == "hessian":
        return ball.edge(top_eigenvector(eigenvalue_steps(objective), LARGEST_RESIDUAL))
    ascent = JointAscent(objective, ball, FAST.worst, restart=number)
    ascent.climb(FAST.worst.first)
    return ascent.shift
