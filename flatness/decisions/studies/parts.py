"""The measurements that a study makes of each checkpoint."""

from typing import Literal

from flatness.schema.settings import ResolvedSettings, Settings

Part = Literal["test", "train", "held_out"]

HELD_OUT = 500
FEWEST_HELD_OUT = 16


def plan_parts(
    asked: Settings, test: int, train: int | None, usual_epsilon: float | None
) -> dict[Part, ResolvedSettings]:
    """`test` and `train` are the splits' sizes. Held-out examples are the last of the test split, and never tested."""
    # Left at the default, the test sample makes room for them.
    room = test if asked.examples or test < 3 * FEWEST_HELD_OUT else test - min(HELD_OUT, test // 3)
    settings = asked.resolved(room, usual_epsilon)
    tested = settings.examples
    parts: dict[Part, ResolvedSettings] = {"test": settings}
    if train is not None:
        parts["train"] = settings.changed(split="train", examples=min(tested, train))
    if test - tested >= FEWEST_HELD_OUT:
        parts["held_out"] = settings.changed(
            held_out=not settings.held_out,
            examples=min(HELD_OUT, test - tested),
            measures=["robust_loss"],
            epsilons=(),
            average_radii=(),
            worst_radii=(),
        )
    return parts
