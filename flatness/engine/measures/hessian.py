"""The Hessian of the clean loss for the weights that ν moves, from Hessian-vector products alone."""

from collections.abc import Iterator
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from torch import Tensor
from torch.nn.functional import cross_entropy

from flatness.engine.runner.engines import Want
from flatness.engine.runner.plan import forward_operations
from flatness.engine.search.problem import Problem
from flatness.errors import FlatnessError, is_out_of_memory, last_line
from flatness.inputs.datasets.split import Array
from flatness.schema.figures import Hessian

HESSIAN_PASSES = 150  # a guess, for the progress bar
MOST_STEPS, MOST_TRACE_SWEEPS = 120, 40
MOST_EXACT_WEIGHTS, MOST_EXACT_OPERATIONS = 5000, 1e11
# Shares of each figure. An eigenvalue's true error is about the square of its residual's share.
LARGEST_RESIDUAL, SMALLEST_RESIDUAL, TRACE_ERROR = 0.02, 0.05, 0.04


class Ritz(NamedTuple):
    """Lanczos's estimates of the extreme eigenvalues, and how far from each a true one can lie."""

    smallest: float
    largest: float
    smallest_residual: float
    largest_residual: float
    top_coordinates: Array  # of the largest's eigenvector, in the Lanczos vectors
    vector: Tensor  # the newest of those

    @property
    def has_largest(self) -> bool:
        return self.largest_residual <= LARGEST_RESIDUAL * abs(self.largest)

    @property
    def has_smallest(self) -> bool:
        # Near zero the eigenvalues crowd, and the smallest matters only beside the largest.
        return self.smallest_residual <= max(SMALLEST_RESIDUAL * abs(self.smallest), 1e-5 * abs(self.largest))


def hessian(problem: Problem) -> Hessian:
    for ritz in lanczos(problem):
        if ritz.has_largest and ritz.has_smallest:
            break
    trace, error, sweeps = _trace(problem)
    size = len(problem.runner.weights)
    work = size * len(problem) * forward_operations(problem.runner.classifier.outline)
    if error > TRACE_ERROR * abs(trace) and size <= MOST_EXACT_WEIGHTS and work <= MOST_EXACT_OPERATIONS:
        # Where the eigenvalues nearly cancel no sampling is precise, but a small model can afford the diagonal itself.
        trace, error, sweeps = sum(problem.runner.map(partial(_diagonal, problem), range(size))), 0, sweeps + size
    return Hessian(
        largest=ritz.largest,
        smallest=ritz.smallest,
        trace=trace,
        convexity=abs(ritz.smallest / ritz.largest) if ritz.largest else 0,
        largest_residual=ritz.largest_residual,
        smallest_residual=ritz.smallest_residual,
        trace_error=error,
        products=len(ritz.top_coordinates) + sweeps,
        converged=ritz.has_largest and ritz.has_smallest and error <= TRACE_ERROR * abs(trace),
    )


def top_eigenvector(problem: Problem) -> Tensor:
    basis = []
    for ritz in lanczos(problem):
        basis.append(ritz.vector)
        if ritz.has_largest:
            break
    return reduce(
        Tensor.add_, (float(weight) * vector for weight, vector in zip(ritz.top_coordinates, basis, strict=True))
    )


def lanczos(problem: Problem) -> Iterator[Ritz]:
    """Better estimates after each product. It keeps no basis: rounding only repeats eigenvalues that it has found."""
    vector = _signs(problem, "lanczos")
    vector, previous = vector / vector.norm(), torch.zeros_like(vector)
    diagonal, beside = [], [0.0]
    for _ in range(MOST_STEPS):
        product = reduce(Tensor.add_, problem.batches(partial(_product, problem, vector)))
        diagonal.append(float(product @ vector))
        product -= diagonal[-1] * vector + beside[-1] * previous
        beside.append(float(product.norm()))
        if not np.isfinite(beside[-1]):
            raise _no_hessian("they are not finite")
        values, vectors = eigh_tridiagonal(diagonal, beside[1:-1])
        residuals = beside[-1] * np.abs(vectors[-1])
        yield Ritz(values[0], values[-1], residuals[0], residuals[-1], vectors[:, -1], vector)
        vector, previous = product / beside[-1], vector


def _trace(problem: Problem) -> tuple[float, float, int]:
    """Hutchinson's estimate, its standard error, and the sweeps it took. Each batch gets a vector of its own."""

    def probe(sweep: int, rows: Tensor) -> float:
        vector = _signs(problem, "trace", sweep, int(rows[0]))
        return float(_product(problem, vector, rows) @ vector)

    table = []
    for sweep in range(MOST_TRACE_SWEEPS):
        table.append(list(problem.batches(partial(probe, sweep))))
        if sweep and np.size(table) >= 24:
            trace, error = np.mean(table, 0).sum(), np.sqrt(np.var(table, 0, ddof=1).sum() / len(table))
            if error <= TRACE_ERROR * abs(trace):
                break
    return float(trace), float(error), len(table)


def _diagonal(problem: Problem, place: int) -> float:
    vector = torch.zeros_like(problem.runner.weights)
    vector[place] = 1
    return float(_product(problem, vector, problem.rows)[place])


def _signs(problem: Problem, *purpose: object) -> Tensor:
    weights = problem.runner.weights
    generator = torch.Generator(weights.device).manual_seed(problem.seed_for(*purpose))
    return torch.empty_like(weights).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def _product(problem: Problem, vector: Tensor, rows: Tensor) -> Tensor:
    """The share of `rows` in the Hessian of the mean loss, times `vector`."""
    with problem.runner.differentiable(len(rows)) as (forward, leaves, flattened), torch.enable_grad():
        try:
            loss = cross_entropy(forward(problem.images(rows)), problem.labels[rows], reduction="sum") / len(problem)
            slope = flattened(torch.autograd.grad(loss, leaves, create_graph=True, materialize_grads=True)) @ vector
            product = flattened(torch.autograd.grad(slope, leaves, materialize_grads=True))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise _no_hessian(last_line(error)) from error
    problem.runner.count(Want.BOTH_GRADIENTS, 2 * len(rows))
    return product


def _no_hessian(reason: str) -> FlatnessError:
    return FlatnessError(
        "no_hessian", f"The model has no second derivatives ({reason}). Ask for other measures or directions."
    )
