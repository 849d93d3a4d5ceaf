"""Robust loss, on which every other measure rests."""

from flatness.engine.probes.behaviour import require_finite
from flatness.engine.search.objective import Objective
from flatness.engine.search.reference import Reference
from flatness.presets import ReferenceSchedule


def robust_loss(objective: Objective, schedule: ReferenceSchedule) -> Reference:
    """R(w): for each example, the highest loss of f(x + δ; w) over δ within the threat."""
    reference = Reference(objective)
    require_finite(reference.clean_logits)
    reference.search(schedule)
    return reference
