"""Means with honest error bars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from flatness.schema.figures import Estimate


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

    @classmethod
    def under_draws(cls, values: ArrayLike, groups: ArrayLike, by_draw: ArrayLike, depth_errors: ArrayLike) -> "Mean":
        """Of the average case. Each of the `groups` had draws of its own, or else all shared those in `by_draw`.

        `depth_errors` come from searching only a few draws deeply, and so have few degrees of freedom.
        """
        if np.size(by_draw):
            return cls.of(values).widened(cls.of(by_draw))
        return cls.of(values, groups).widened(cls(0, float(np.linalg.norm(np.asarray(depth_errors))), 5))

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
        quantile = t_quantile(confidence, self.degrees_of_freedom)
        lean = self.skewness * (2 * _normal_quantile(confidence) ** 2 + 1) / 6
        return Estimate(
            value=self.value,
            low=self.value - (quantile + max(-lean, 0)) * self.standard_error,
            high=self.value + (quantile + max(lean, 0)) * self.standard_error,
        )


def share(flags: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The share of true `flags`, with Wilson's interval, which holds near 0 and 1 too. Fractions only vary less."""
    values, squared = np.asarray(flags, dtype=np.float64), _normal_quantile(confidence) ** 2
    value, count = float(values.mean()), len(values)
    centre = (count * value + squared / 2) / (count + squared)
    half = (squared * (count * value * (1 - value) + squared / 4)) ** 0.5 / (count + squared)
    return Estimate(value=value, low=centre - half if value else 0, high=centre + half if value < 1 else 1)


def paired_share(ours: ArrayLike, theirs: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The difference of two shares of the same examples, with the interval of Agresti and Min (2005).

    Either side may be a mean over several models. Student's quantile keeps the rate for the few examples of a class.
    """
    changes = np.subtract(ours, theirs, dtype=np.float64)
    value, count, total = float(changes.mean()), len(changes) + 2, float(changes.sum())
    half = t_quantile(confidence, count - 2) * (float(changes @ changes) + 1 - total**2 / count) ** 0.5 / count
    return Estimate(
        value=value, low=np.clip(total / count - half, -1, value), high=np.clip(total / count + half, value, 1)
    )


def t_quantile(confidence: float, degrees_of_freedom: float) -> float:
    """Of a two-sided interval."""
    return float(special.stdtrit(degrees_of_freedom, (1 + confidence) / 2))


def _normal_quantile(confidence: float) -> float:
    return float(special.ndtri((1 + confidence) / 2))
