"""The measurements that a study makes of each checkpoint."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from flatness.schema.settings import DEFAULT_EXAMPLES, ResolvedSettings, Settings
from flatness.statistics import Mean

Part = Literal["test", "train", "held_out"]

TESTED_PER_HELD_OUT = 2
FEWEST_HELD_OUT = 16
CLEARLY = 0.999  # the confidence of an interval that rules a checkpoint out


def plan_parts(
    asked: Settings, test: int, train: int | None, usual_epsilon: float | None
) -> dict[Part, ResolvedSettings]:
    """`test` and `train` are the splits' sizes. Held-out examples are the last of the test split, and never tested."""
    # Left at the default, the test sample makes room for them.
    spare = min(DEFAULT_EXAMPLES // TESTED_PER_HELD_OUT, test // (1 + TESTED_PER_HELD_OUT))
    room = test if asked.examples or spare < FEWEST_HELD_OUT else test - spare
    settings = asked.resolved(room, usual_epsilon)
    tested = settings.examples
    parts: dict[Part, ResolvedSettings] = {"test": settings}
    if train is not None:
        parts["train"] = settings.changed(split="train", examples=min(tested, train))
    if test - tested >= FEWEST_HELD_OUT:
        parts["held_out"] = settings.without_flatness(
            held_out=not settings.held_out,
            examples=min(max(tested // TESTED_PER_HELD_OUT, FEWEST_HELD_OUT), test - tested),
        )
    return parts


def contenders(test_losses: Mapping[str, Sequence[float]]) -> list[str]:
    """The checkpoints that held-out examples must choose among: none, if one is clearly the best."""
    close = near_the_lowest(test_losses)
    return close if len(close) > 1 else []


def near_the_lowest(test_losses: Mapping[str, Sequence[float]]) -> list[str]:
    """Those whose robust loss on test examples is not clearly above the lowest, example by example."""
    lowest = min(test_losses.values(), key=np.mean, default=())
    return [name for name, own in test_losses.items() if Mean.of(np.subtract(own, lowest)).estimate(CLEARLY).low <= 0]
