"""The robust and the clean loss along a line through the weights, or over a plane."""

from collections.abc import Collection, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from flatness.engine.jobs.experiment import Experiment, conduct
from flatness.engine.measures.hessian import top_eigenvector
from flatness.engine.measures.rise import finite
from flatness.engine.model.loading import Model
from flatness.engine.runner.runner import Passes
from flatness.engine.search.ascent import climb
from flatness.engine.search.joint import JointAscent
from flatness.engine.search.problem import Problem, cross_entropy, joined, margins, taken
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
    device: str | torch.device | None = None,
    on_progress: OnProgress | None = None,
    without: Collection[Gain] = (),
) -> Landscape:
    """`settings` must be resolved against `split`."""
    work = partial(_survey, settings)
    return conduct(work, model, split, settings, moves_weights=True, device=device, on_progress=on_progress)


def _survey(settings: ResolvedLandscapeSettings, experiment: Experiment) -> Landscape:
    problem, half = experiment.problem, (settings.points or 0) // 2
    passes = likely_passes(settings)
    experiment.tracker.plan(FAST.reference.passes + passes)
    reference, evidence = experiment.robust_loss(FAST.reference)
    centre = Spot(problem.runner.weights, reference.points, _means(reference.margins, reference.clean_margins, 0))
    walk = partial(_line, problem, half, settings.length or 0)
    surface, errors = None, None
    with experiment.tracker.stage("landscape", passes):
        directions = (_direction(experiment, settings, settings.direction, n) for n in range(settings.directions))
        if settings.surface:
            across = _direction(experiment, settings, "random", 1)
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


def _line(problem: Problem, half: int, length: float, centre: Spot, direction: Tensor) -> Iterator[tuple[int, Spot]]:
    """Walk outwards both ways. Each search starts where its neighbour's ended."""
    run = following(half)

    def search(model: Passes, start: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        labels, reached = problem.labels[rows], climb(problem, model, rows, taken(start, rows), run)
        clean = margins(model.logits(problem.images(rows)), labels)
        return reached.points, margins(reached.logits, labels).maximum(clean), clean

    yield 0, centre
    for side in (-1, 1):
        spot = centre
        for step in range(side, side * (half + 1), side):
            weights = centre.weights + direction * (step / half)
            points, robust, clean = joined(problem.batches(partial(search, problem.runner.at(weights), spot.points)))
            spot = Spot(weights, points, _means(robust, clean, length))
            yield step, spot


def _in_order(line: Iterator[tuple[int, Spot]]) -> Array:
    losses = {step: spot.losses for step, spot in line}
    return np.array([losses[step] for step in sorted(losses)])


def _means(robust: Tensor, clean: Tensor, length: float) -> Array:
    return np.asarray(finite(cross_entropy(torch.stack([robust, clean])), length).mean(1))


def _direction(experiment: Experiment, settings: ResolvedLandscapeSettings, kind: Direction, number: int) -> Tensor:
    problem, length = experiment.problem, settings.length or 0
    ball, runner = experiment.ball(length), problem.runner
    if kind == "random":
        direction = ball.draw(problem.seed_for("landscape", number))
    elif kind == "hessian":
        direction = top_eigenvector(problem)
    else:
        ascent = JointAscent(problem, ball, FAST.worst, restart=number)
        ascent.climb(FAST.worst.first)
        direction = ascent.shift
    if settings.scaling == "layer":
        return ball.edge(direction)
    layers = zip(runner.layers.split(direction), runner.layers.split(runner.weights), strict=True)
    return torch.cat([_by_filter(ours, weights * length).flatten() for ours, weights in layers])


def _by_filter(direction: Tensor, weights: Tensor) -> Tensor:
    """Each output channel of `direction`, as long as that of `weights` (Li et al., 2018). A vector is one filter."""
    direction, weights = (
        tensor.flatten(1) if tensor.ndim > 1 else tensor.view(1, -1) for tensor in (direction, weights)
    )
    norms: Tensor = direction.norm(dim=1, keepdim=True)
    return direction * torch.where(norms > 1e-30, weights.norm(dim=1, keepdim=True) / norms, 0)
