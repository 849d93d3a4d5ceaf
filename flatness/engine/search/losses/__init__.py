"""A module for each row of `LOSSES`."""

from flatness.engine.runner.goal import Loss
from flatness.engine.search.choosing import class_in
from flatness.errors import FlatnessError


def loss_of(name: str, classes: int) -> Loss:
    loss: Loss = class_in(__name__, name, Loss)()
    if classes < loss.fewest_classes:
        raise FlatnessError(
            "invalid_request",
            f"loss: {name} needs {loss.fewest_classes} classes or more, and the model has {classes}. Leave `loss` out.",
        )
    return loss
