"""How flatness goes with robustness across a study's checkpoints."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from flatness.schema.figures import Estimate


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
