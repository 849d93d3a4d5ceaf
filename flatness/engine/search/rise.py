"""How much an example's robust loss rises under ν."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from flatness.errors import FlatnessError
from flatness.inputs.datasets.split import Array


class Scores(NamedTuple):
    """The loss at the reference's point, and at the point that a search under ν found."""

    at_reference: Tensor
    at_found: Tensor

    @property
    def worst(self) -> Tensor:
        return self.at_reference.maximum(self.at_found)


def pooled_rise(perturbed: Scores, unperturbed: Scores) -> Tensor:
    """Both terms get both points, so that neither is searched harder than the other.

    What one search finds and the other missed then cancels, and the rise is exactly zero where ν is.
    """
    return perturbed.worst - unperturbed.worst


def finite(losses: Tensor, radius: float) -> Array:
    values = losses.cpu().numpy().astype(np.float64)
    if not np.isfinite(values).all():
        raise FlatnessError(
            "non_finite_output",
            f"The model's scores overflow or are NaN when its weights move by {radius:g}. Use a smaller radius.",
        )
    return values
