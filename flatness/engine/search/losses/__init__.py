"""A module for each row of `LOSSES`."""

from flatness.engine.runner.goal import Loss
from flatness.engine.search.choosing import class_in


def loss_of(name: str) -> Loss:
    loss: Loss = class_in(__name__, name, Loss)()
    return loss
