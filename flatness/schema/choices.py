"""The tables of norms, losses and weight balls. Each row has a module of the same name in the engine.

docs/architecture.md says how to add one.
"""

from typing import NamedTuple


class Norm(NamedTuple):
    symbol: str
    usual_epsilon: float
    is_per_pixel: bool = False  # ε then bounds each pixel: it is under 1, and a dataset may have a usual one


class Scaling(NamedTuple):
    words: str
    average_radius: float  # the usual ones
    worst_radius: float


# engine/search/threats
NORMS = {
    "linf": Norm("L∞", 8 / 255, is_per_pixel=True),
    "l2": Norm("L2", 0.5),
    "l1": Norm("L1", 12),
}
# engine/search/losses. Each table's first row is the default, and reports name any other in these words.
LOSSES = {
    "cross_entropy": "cross-entropy",
    "normalised_logits": "cross-entropy of normalised logits",
}
# engine/search/balls
SCALINGS = {
    "layer": Scaling("ν scaled by layer", 0.5, 0.003),
    "filter": Scaling("ν scaled by filter", 0.5, 0.003),
    "element": Scaling("ν scaled by element", 0.2, 0.002),
}
