"""Means with honest error bars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flatness.schema.results import Estimate


@dataclass(frozen=True)
class Mean:
    """A sample mean, with what a t interval needs."""

    value: float
    standard_error: float
    degrees_of_freedom: float
    skewness: float = 0.0  # of the mean itself

    @classmethod
    def of(cls, values: ArrayLike, groups: ArrayLike | None = None) -> "Mean":
        """The mean of `values`. Those in one of the `groups` may be correlated; there must be two groups or more."""
        numbers = np.asarray(values, dtype=np.float64)
        residuals = (numbers - numbers.mean()) / len(numbers)
        if groups is not None:
            residuals = np.bincount(np.unique(groups, return_inverse=True)[1], residuals)
        count, squares = len(residuals), float(np.sum(residuals**2))
        skewness = float(np.sum(residuals**3)) / squares**1.5 if squares > 1e-150 else 0.0
        return cls(float(numbers.mean()), (squares * count / (count - 1)) ** 0.5, count - 1, skewness)

    def widened(self, other: "Mean") -> "Mean":
        """This mean, with the independent error of `other` added (Welch and Satterthwaite)."""
        variance = self.standard_error**2 + other.standard_error**2
        if not variance:
            return self
        parts = (self, other)
        freedom = 1 / sum((part.standard_error**2 / variance) ** 2 / part.degrees_of_freedom for part in parts)
        skewness = sum(part.skewness * (part.standard_error**2 / variance) ** 1.5 for part in parts)
        return Mean(self.value, variance**0.5, freedom, skewness)

    def estimate(self, confidence: float = 0.95) -> Estimate:
        """A two-sided t interval.

        Losses have a long tail, so a sample tends to understate both the mean and its error. The side towards the
        tail is lengthened by the Cornish-Fisher term for skewness; the other side stays as it is.
        """
        quantile = float(special.stdtrit(self.degrees_of_freedom, (1 + confidence) / 2))
        lean = self.skewness * (2 * float(special.ndtri((1 + confidence) / 2)) ** 2 + 1) / 6
        return Estimate(
            value=self.value,
            low=self.value - (quantile + max(-lean, 0)) * self.standard_error,
            high=self.value + (quantile + max(lean, 0)) * self.standard_error,
        )


def share(flags: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The share of true `flags`, with Wilson's interval, which holds near 0 and 1 too."""
    values = np.asarray(flags, dtype=np.bool_)
    count, value = len(values), float(values.mean())
    spread = float(special.ndtri((1 + confidence) / 2)) ** 2 / count
    centre = (value + spread / 2) / (1 + spread)
    half = (spread * value * (1 - value) + spread**2 / 4) ** 0.5 / (1 + spread)
    return Estimate(value=value, low=min(max(centre - half, 0), value), high=max(min(centre + half, 1), value))
