"""The Hessian of the clean loss, for the weights that ν moves."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import islice

import torch
from torch import Tensor

from flatness.engine.measures.spectrum import Ritz, Trace, hutchinson, lanczos
from flatness.engine.measures.subject import Measured, Subject
from flatness.engine.runner.executors import Want
from flatness.engine.runner.plan import forward_operations
from flatness.engine.search.luck import FEW_DRAWS
from flatness.engine.search.objective import Objective
from flatness.errors import FlatnessError, is_out_of_memory, last_line
from flatness.schema.figures import Hessian

MOST_STEPS, MOST_TRACE_SWEEPS, FEWEST_PROBES = 120, 40, 24
MOST_EXACT_WEIGHTS, MOST_EXACT_OPERATIONS = 5000, 1e11
# Shares of each figure. An eigenvalue's true error is about the square of its residual's share.
LARGEST_RESIDUAL, SMALLEST_RESIDUAL, TRACE_ERROR = 0.02, 0.05, 0.04


def measure(subject: Subject) -> Measured:
    objective = subject.reference.objective
    for ritz in eigenvalue_steps(objective):
        if _has_converged(ritz):
            break
    trace = _trace(objective)
    hessian = Hessian(
        largest=ritz.largest,
        smallest=ritz.smallest,
        trace=trace.value,
        convexity=abs(ritz.smallest / ritz.largest) if ritz.largest else 0,
        largest_residual=ritz.largest_residual,
        smallest_residual=ritz.smallest_residual,
        trace_error=trace.standard_error,
        products=len(ritz.top_coordinates) + trace.products,
        converged=_has_converged(ritz) and _is_precise(trace),
    )
    return Measured(hessian)


def passes(subject: Subject) -> float:
    return 150


def eigenvalue_steps(objective: Objective) -> Iterator[Ritz]:
    def hessian_times(vector: Tensor) -> Tensor:
        return reduce(Tensor.add_, objective.batches(lambda rows: _product(objective, rows, vector)))

    return islice(lanczos(hessian_times, _signs(objective, "lanczos")), MOST_STEPS)


def _has_converged(ritz: Ritz) -> bool:
    # Near zero the eigenvalues crowd, and the smallest matters only beside the largest.
    allowed = max(SMALLEST_RESIDUAL * abs(ritz.smallest), 1e-5 * abs(ritz.largest))
    return ritz.largest_residual <= LARGEST_RESIDUAL * abs(ritz.largest) and ritz.smallest_residual <= allowed


def _is_precise(trace: Trace) -> bool:
    return trace.standard_error <= TRACE_ERROR * abs(trace.value)


def _trace(objective: Objective) -> Trace:
    runner, size = objective.runner, len(objective.runner.weights)
    terms = [partial(_product, objective, rows) for rows in objective.rows.split(runner.plan.batch)]
    for trace in hutchinson(terms, partial(_signs, objective, "trace"), runner.map):
        if trace.products == MOST_TRACE_SWEEPS or (trace.products * len(terms) >= FEWEST_PROBES and _is_precise(trace)):
            break
    work = size * len(objective) * forward_operations(runner.classifier.outline)
    if _is_precise(trace) or size > MOST_EXACT_WEIGHTS or work > MOST_EXACT_OPERATIONS:
        return trace
    # Where the eigenvalues nearly cancel no sampling is precise, but a small model can afford the diagonal itself.
    return Trace(sum(runner.map(partial(_diagonal, objective), range(size))), 0, trace.products + size)


def _diagonal(objective: Objective, place: int) -> float:
    vector = torch.zeros_like(objective.runner.weights)
    vector[place] = 1
    return float(_product(objective, objective.rows, vector)[place])


def _signs(objective: Objective, *purpose: object) -> Tensor:
    weights = objective.runner.weights
    generator = torch.Generator(weights.device).manual_seed(objective.seed_for(*purpose))
    return torch.empty_like(weights).bernoulli_(0.5, generator=generator).mul_(2).sub_(1)


def _product(objective: Objective, rows: Tensor, vector: Tensor) -> Tensor:
    """The share of `rows` in the Hessian of the mean loss, times `vector`."""
    with objective.runner.differentiable(len(rows)) as (forward, leaves, flattened), torch.enable_grad():
        try:
            draws = objective.runner.draws(objective.seed_for("hessian", int(rows[0])), FEW_DRAWS)
            logits = (objective.loss.read(forward(objective.images(rows))) for _ in draws)
            losses = torch.stack([objective.loss.of_margins(objective.margins(each, rows)) for each in logits]).mean(0)
            slope = torch.autograd.grad(
                losses.sum() / len(objective), leaves, create_graph=True, materialize_grads=True
            )
            product = flattened(torch.autograd.grad(flattened(slope) @ vector, leaves, materialize_grads=True))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            raise _no_hessian(last_line(error)) from error
    if not product.isfinite().all():
        raise _no_hessian("they are not finite")
    objective.runner.count(Want.BOTH_GRADIENTS, 2 * len(rows))
    return product


def _no_hessian(reason: str) -> FlatnessError:
    return FlatnessError(
        "no_hessian", f"The model has no second derivatives ({reason}). Ask for other measures or directions."
    )
