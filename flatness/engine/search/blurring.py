"""How much noise on the images shows a model's gradients best.

A model that was trained against L∞ may ignore every small change of a pixel. Its gradients then say nothing of the
large changes that other threats allow, unless they are taken at noisy images. On a smooth model, noise only misleads.
"""

from dataclasses import replace

import torch

from flatness.engine.search.ascent import climb
from flatness.engine.search.objective import Objective
from flatness.presets import run_of

EXAMPLES, STEPS = 16, 8


def with_best_blur(objective: Objective) -> Objective:
    """Of those that its threat lists, by a short run on a few examples with each."""
    if not (objective.threat.blurs and objective.threat.epsilon):
        return objective
    model = objective.runner.at(objective.runner.weights)

    def margin(tried: Objective) -> float:
        runs = tried.batches(
            lambda rows: climb(tried, model, rows, tried.images(rows), run_of(STEPS), "blur").margins,
            tried.rows[:EXAMPLES],
        )
        return float(torch.cat(list(runs)).mean())

    return max(
        (replace(objective, threat=replace(objective.threat, blur=b)) for b in objective.threat.blurs), key=margin
    )
