"""Robust loss, on which every other measure rests."""

from flatness.engine.probes.behaviour import require_finite
from flatness.engine.search.blurring import with_best_blur
from flatness.engine.search.luck import LuckyPoints
from flatness.engine.search.objective import Objective
from flatness.engine.search.pilots import converge_random
from flatness.engine.search.points import Points
from flatness.engine.search.protocol import restart
from flatness.engine.search.waves import Waves
from flatness.presets import Effort, Protocol


def robust_loss(objective: Objective, preset: Effort | Protocol) -> Points:
    """R(w): for each example, the highest loss of f(x + δ; w) over δ within the threat."""
    kind = LuckyPoints if objective.runner.is_random else Points
    points = kind.at_the_images(objective if isinstance(preset, Protocol) else with_best_blur(objective))
    require_finite(points.clean_logits)
    if isinstance(preset, Protocol):
        restart(points, preset)
    elif isinstance(points, LuckyPoints):
        converge_random(points, preset)
    else:
        Waves(points, preset, "reference").converge()
    return points
