"""At which ε does the model still withstand some attacks? Beyond it, no figure tells two models apart."""

from dataclasses import replace

import numpy as np
import torch

from flatness.engine.search.ascent import climb
from flatness.engine.search.blurring import with_best_blur
from flatness.engine.search.objective import Objective, as_pixels
from flatness.inputs.datasets.split import Split
from flatness.presets import run_of

EXAMPLES, STEPS, HALVINGS = 64, 5, 12
SLOW_STEPS = 30  # where gradients are taken under noise
SURVIVORS = 1 / 3  # of the examples that are right when clean: far from saturation, as this search is a short one
BLURRED_SURVIVORS = 1 / 2  # where a blur helps, one run finds far less than many


def usable_epsilon(objective: Objective, split: Split, largest: float) -> float | None:
    """The first of `largest`, its half, its quarter and so on that enough examples survive.

    It goes by the split's first examples and a fixed seed, so a model gets one answer whatever the sample and seed.
    """
    first, device = np.arange(min(EXAMPLES, split.probed)), objective.labels.device
    labels = torch.from_numpy(split.labels[first]).to(device)
    pilot = replace(objective, pixels=as_pixels(split.images[first], device), labels=labels, seed=0)
    model = pilot.runner.at(pilot.runner.weights)

    def broken(within: Objective, rows: torch.Tensor) -> torch.Tensor:
        run = replace(run_of(SLOW_STEPS if within.threat.blur or within.runner.is_random else STEPS), noise=0)
        runs = within.batches(lambda part: climb(within, model, part, within.images(part), run).fooled, rows)
        return rows[torch.cat(list(runs))]

    rows = pilot.rows[pilot.logits(model).argmax(1) == labels]
    right = len(rows)
    for halvings in range(HALVINGS if len(rows) else 0):
        # What survives one ε survives a smaller one.
        within = with_best_blur(pilot.within(epsilon := largest / (1 << halvings)))
        rows = broken(within, rows)
        if len(rows) <= (1 - (BLURRED_SURVIVORS if within.threat.blur else SURVIVORS)) * right:
            return epsilon
    return None
