"""Draws that were searched to different depths, added up as in multilevel Monte Carlo (Giles, 2008).

With r_l the rise after level l, the mean of the deepest is E r_0 + Σ E(r_l − r_{l−1}). Each term is estimated from the
draws that reached its level. They were chosen at random, so the sum has no bias against searching every draw that deep.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from flatness.engine.search.draws import Draw
from flatness.inputs.datasets.split import Array


class Levels(NamedTuple):
    rises: Array  # by example. Where its group did not reach a level, the others' mean gain stands in.
    monte_carlo_error: float  # what another seed would change
    depth_errors: Array  # each draw's part in that, as far as the examples' own values do not show it
    shortfall: float | None  # what another level would add


def _next_gain(gains: Sequence[float]) -> float:
    """What another level would add, if gains go on shrinking as the last one did."""
    return float(gains[-1] * min(gains[-1] / gains[-2], 0.5)) if min(gains[-2:]) > 0 else 0.0


def add_levels(draws: Sequence[Draw], groups: Array) -> Levels:
    """`groups` says which group each example is in. Those of one group stand together."""
    shares, starts = np.bincount(groups) / len(groups), np.flatnonzero(np.diff(groups, prepend=-1))
    rises, means = np.zeros(len(groups)), []
    errors, unseen = np.zeros((2, len(draws)))  # each draw's part in the estimate's error
    gains = [np.diff(draw.rises, axis=0, prepend=0) for draw in draws]
    for level in range(max(map(len, gains))):
        reaching = [number for number, each in enumerate(gains) if len(each) > level]
        own = np.array([draws[number].group for number in reaching])
        counts, totals = np.bincount(own, minlength=len(shares)), np.zeros(len(groups))
        for number, group in zip(reaching, own, strict=True):
            totals[starts[group] :][: gains[number].shape[1]] += gains[number][level] / counts[group]
        covered = shares[counts > 0].sum()
        means.append(totals.mean() / covered)
        rises += np.where(counts[groups] > 0, totals, means[-1])
        values = np.array([gains[number][level].mean() for number in reaching])
        # With one draw in a group, its luck cannot be told from the group's own difference. Counting both errs high.
        centres, peers = (
            (np.bincount(own, values)[own] / counts[own], counts[own]) if counts.min() > 1 else (means[-1], len(own))
        )
        parts = (values - centres) * shares[own] / counts[own] / covered * np.sqrt(peers / (peers - 1))
        errors[reaching] += parts
        unseen[reaching] += parts * np.sqrt(max(1 - covered**2, 0))
    shortfall = _next_gain(means) if len(means) > 1 else None
    return Levels(rises, float(np.linalg.norm(errors)), unseen, shortfall)
