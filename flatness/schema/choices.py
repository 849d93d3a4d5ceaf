"""The tables of norms, losses and weight balls. Each row has a module of the same name in the engine.

docs/architecture.md says how to add one.
"""

from typing import NamedTuple


class Norm(NamedTuple):
    symbol: str
    usual_epsilon: float
    is_per_pixel: bool = False  # ε then bounds each pixel: it is under 1, and a dataset may have a usual one


# engine/search/threats
NORMS = {
    "linf": Norm("L∞", 8 / 255, is_per_pixel=True),
    "l2": Norm("L2", 0.5),
}
# engine/search/losses. Each table's first row is the default, and reports name any other in these words.
LOSSES = {
    "cross_entropy": "cross-entropy",
}
# engine/search/balls
SCALINGS = {
    "layer": "ν scaled by layer",
    "filter": "ν scaled by filter",
}
