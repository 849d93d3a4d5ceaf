"""Eigenvalues and the trace of any symmetric linear operator, from its products with vectors alone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor

from flatness.inputs.datasets.split import Array

Operator = Callable[[Tensor], Tensor]


class Ritz(NamedTuple):
    """Lanczos's estimates of the extreme eigenvalues, and how far from each a true one can lie."""

    smallest: float
    largest: float
    smallest_residual: float
    largest_residual: float
    top_coordinates: Array  # of the largest's eigenvector, in the Lanczos vectors
    vector: Tensor  # the newest of those


class Trace(NamedTuple):
    value: float
    standard_error: float
    products: int  # with each term


def lanczos(operator: Operator, start: Tensor) -> Iterator[Ritz]:
    """Better estimates after each product. It keeps no basis: rounding only repeats eigenvalues that it has found."""
    vector, previous = start / start.norm(), torch.zeros_like(start)
    diagonal, beside = [], [0.0]
    while True:
        product = operator(vector)
        diagonal.append(float(product @ vector))
        product = product - diagonal[-1] * vector - beside[-1] * previous
        beside.append(float(product.norm()))
        values, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
        residuals = beside[-1] * np.abs(vectors[-1])
        yield Ritz(values[0], values[-1], residuals[0], residuals[-1], vectors[:, -1], vector)
        if not beside[-1]:
            return
        vector, previous = product / beside[-1], vector


def top_eigenvector(steps: Iterable[Ritz], residual: float) -> Tensor:
    """From the first of Lanczos's `steps` whose largest eigenvalue has no more than that relative `residual`."""
    basis = []
    for ritz in steps:
        basis.append(ritz.vector)
        if ritz.largest_residual <= residual * abs(ritz.largest):
            break
    parts = zip(ritz.top_coordinates, basis, strict=True)
    return reduce(Tensor.add_, (float(weight) * vector for weight, vector in parts))


def hutchinson(
    terms: Sequence[Operator], signs: Callable[[int, int], Tensor], apply: Callable[..., Iterable[Any]] = map
) -> Iterator[Trace]:
    """Better estimates of the trace of a sum of `terms`: the mean of vᵀAv over vectors v of random signs.

    `signs(round, term)` gives each term a vector of its own, which costs nothing more and lowers the error.
    """
    table: list[list[float]] = []

    def probe(term: int) -> float:
        vector = signs(len(table), term)
        return float(terms[term](vector) @ vector)

    for rounds in count(1):
        table.append(list(apply(probe, range(len(terms)))))
        if rounds > 1:
            error = np.sqrt(np.var(table, 0, ddof=1).sum() / rounds)
            yield Trace(float(np.mean(table, 0).sum()), float(error), rounds)
