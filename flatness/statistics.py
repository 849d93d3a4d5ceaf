"""Means with honest error bars."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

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
        quantile = float(stats.t.interval(confidence, self.degrees_of_freedom)[1])
        lean = self.skewness * (2 * _normal_quantile(confidence) ** 2 + 1) / 6
        return Estimate(
            value=self.value,
            low=self.value - (quantile + max(-lean, 0)) * self.standard_error,
            high=self.value + (quantile + max(lean, 0)) * self.standard_error,
        )


def share(flags: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The share of true `flags`, with Wilson's interval, which holds near 0 and 1 too."""
    values = np.asarray(flags, dtype=np.bool_)
    test = stats.binomtest(int(values.sum()), len(values))
    low, high = test.proportion_ci(confidence, method="wilson")
    return Estimate(value=test.statistic, low=low, high=high)


def paired_share(ours: ArrayLike, theirs: ArrayLike, confidence: float = 0.95) -> Estimate:
    """The difference of two shares of the same examples, with the interval of Agresti and Min (2005)."""
    changes = np.asarray(ours, dtype=np.int8) - np.asarray(theirs, dtype=np.int8)
    value, count = float(changes.mean()), len(changes) + 2
    gained, lost = float(np.sum(changes > 0)) + 0.5, float(np.sum(changes < 0)) + 0.5
    half = _normal_quantile(confidence) * (gained + lost - (gained - lost) ** 2 / count) ** 0.5 / count
    centre = (gained - lost) / count
    return Estimate(value=value, low=min(centre - half, value), high=max(centre + half, value))


def correlation(first: ArrayLike, second: ArrayLike, *, of_ranks: bool = False) -> Estimate | None:
    """Pearson's or Spearman's, with Fisher's interval. None for under four pairs, or where one side is constant."""
    pairs = np.array([first, second], dtype=np.float64)
    if pairs.shape[1] < 4 or not np.ptp(pairs, axis=1).all():
        return None
    if of_ranks:
        return _rank_correlation(pairs)
    pearson = stats.pearsonr(*pairs)
    low, high = pearson.confidence_interval()
    return Estimate(value=pearson.statistic, low=low, high=high)


def _rank_correlation(pairs: NDArray[np.float64]) -> Estimate:
    """SciPy has no interval for it. The variance is that of Fieller, Hartley and Pearson (1957)."""
    value, count = float(stats.spearmanr(*pairs).statistic), pairs.shape[1]
    # A perfect order of a few points does not make the interval a point: start from one swap of neighbours.
    nearest = 1 - 12 / (count**3 - count)
    centre = np.arctanh(np.clip(value, -nearest, nearest))
    low, high = np.tanh(stats.norm.interval(0.95, centre, (1.06 / (count - 3)) ** 0.5))
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def _normal_quantile(confidence: float) -> float:
    return float(stats.norm.interval(confidence)[1])
