"""A search without gradients: push random square patches, and keep what raises the loss.

The idea is that of the Square Attack (Andriushchenko et al., 2020).
"""

import torch
from torch import Tensor

from flatness.engine.runner.passes import Passes
from flatness.engine.search.ascent import Reached, better_of, reached
from flatness.engine.search.objective import Objective


def push_patches(objective: Objective, model: Passes, rows: Tensor, start: Tensor, queries: int) -> Reached:
    """On one batch. Patches shrink from half of the image's side to a sixteenth."""
    threat = objective.threat
    project = threat.projection(objective.images(rows))
    _, channels, height, width = start.shape
    generators = (torch.Generator().manual_seed(objective.seed_for("patches", row)) for row in rows.tolist())
    luck = torch.stack([torch.rand(queries, 2 + channels, generator=each) for each in generators], 1).to(start.device)
    best = reached(objective, rows, start, model.logits(start))
    for query, numbers in enumerate(luck):
        side = 0.5 * 8 ** (-query / queries)
        down, across = _stripe(numbers[:, 0], height, side), _stripe(numbers[:, 1], width, side)
        patch = (numbers[:, 2:, None, None] - 0.5).sign() * (down[:, None, :, None] & across[:, None, None, :])
        points = best.points + threat.steepest(patch, best.points) * (threat.patch_step * threat.epsilon)
        project(points)
        best = better_of(best, reached(objective, rows, points, model.logits(points)))
    return best


def _stripe(places: Tensor, length: int, share: float) -> Tensor:
    side = max(round(share * length), 1)
    offsets = torch.arange(length, device=places.device) - (places[:, None] * (length - side + 1)).floor()
    return (offsets >= 0) & (offsets < side)
