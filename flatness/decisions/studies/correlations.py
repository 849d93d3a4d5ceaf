"""How flatness goes with robustness across a study's checkpoints."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import stats

from flatness.schema.figures import Estimate
from flatness.schema.studies import CORRELATED, Correlation, StudiedCheckpoint
from flatness.statistics import t_quantile


def correlations(entries: Sequence[StudiedCheckpoint]) -> Iterator[Correlation]:
    choices: Any = product(CORRELATED, ("test", "train"), ("robust_loss_gap", "robust_loss"))
    for measure, part, against in choices:
        rows = [
            (flatness.value, other.value, entry.run)
            for entry in entries
            if (flatness := entry.figure(measure, part)) and (other := entry.figure(against))
        ]
        first, second, runs = zip(*rows, strict=True) if rows else ((), (), ())
        pearson, spearman = correlation(first, second, runs), correlation(first, second, runs, of_ranks=True)
        if pearson and spearman:
            yield Correlation(
                measure=measure,
                measured_on=part,
                against=against,
                pearson=pearson,
                spearman=spearman,
                checkpoints=len(rows),
                runs=len({*runs}),
            )


def correlation(
    first: ArrayLike, second: ArrayLike, runs: ArrayLike | None = None, *, of_ranks: bool = False
) -> Estimate | None:
    """Pearson's or Spearman's. None for under four pairs, or where one side is constant.

    The interval is Fisher's, for ranks with the variance of Fieller, Hartley and Pearson (1957). Where pairs share
    `runs`, it is at least that of the jackknife over runs. One run bounds nothing: its interval is -1 to 1.
    """
    pairs = np.array([first, second], dtype=np.float64)
    if (count := pairs.shape[1]) < 4 or not np.ptp(pairs, axis=1).all():
        return None
    pairs = stats.zscore(stats.rankdata(pairs, axis=1) if of_ranks else pairs, axis=1)
    value = float(np.clip(np.mean(pairs[0] * pairs[1]), -1, 1))
    # A perfect order of a few points does not make the interval a point: start from one swap of neighbours.
    nearest = 1 - (12 / (count**3 - count) if of_ranks else 1e-12)
    half = stats.norm.ppf(0.975) * ((1.06 if of_ranks else 1) / (count - 3)) ** 0.5
    groups = np.arange(count) if runs is None else np.unique(runs, return_inverse=True)[1]
    if (freedom := int(groups.max())) < count - 1:
        others = np.arctanh(np.clip(_without_each(pairs, groups), -nearest, nearest))
        is_known = np.isfinite(others).all()
        half = max(half, t_quantile(0.95, freedom) * (freedom * others.var()) ** 0.5) if is_known else np.inf
    low, high = np.tanh(np.arctanh(np.clip(value, -nearest, nearest)) + np.array([-half, half]))
    return Estimate(value=value, low=min(low, value), high=max(high, value))


def _without_each(pairs: NDArray[np.float64], groups: NDArray[np.intp]) -> NDArray[np.float64]:
    """The correlation of standardised `pairs` with each group left out. NaN where too little is left."""
    first, second = pairs
    terms = (np.ones_like(first), first, second, first**2, second**2, first * second)
    count, *sums = (term.sum() - np.bincount(groups, term) for term in terms)
    x, y, xx, yy, xy = np.array(sums) / np.where(count > 2, count, np.nan)
    spread = (xx - x**2) * (yy - y**2)
    return np.asarray((xy - x * y) / np.where(spread > 1e-12, spread, np.nan) ** 0.5)
