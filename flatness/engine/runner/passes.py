"""Passes through the model under fixed weights."""

import threading
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flatness.engine.graph.poles import off_black, tamed
from flatness.engine.model.batches import filled
from flatness.engine.runner.compiler import Shape
from flatness.engine.runner.executors import Pass, Want
from flatness.engine.runner.goal import Goal

if TYPE_CHECKING:
    from flatness.engine.runner.runner import Runner

FIRST_DRAWS = 2  # of a random model for each gradient, until more turn out to pay


class Passes:
    """More than `size` examples take several."""

    def __init__(self, runner: "Runner", weights: Tensor, batch: int) -> None:
        self._runner, self.weights, self._batch = runner, weights, batch
        self._lanes = len(weights) if weights.ndim == 2 else 0
        self.size = batch * max(self._lanes, 1)
        self._lock = threading.Lock()
        self._bound: dict[Want, Pass] = {}

    def at(self, weights: Tensor) -> "Passes":
        """The same batches, under other weights."""
        return self._runner.at(weights, self._batch)

    def logits(self, images: Tensor) -> Tensor:
        """Always in float32."""
        return self._runner.loss.read(self._run(Want.LOGITS, torch.float32, images)[0])

    def drawn_logits(self, images: Tensor, seed: int, draws: int) -> Tensor:
        """Of one batch, for each of a random model's `draws`."""
        calls = (Passes._once(self, Want.LOGITS, torch.float32, images) for _ in self._runner.draws(seed, draws))
        return torch.stack([self._runner.loss.read(logits) for (logits,) in calls])

    def gradients(self, images: Tensor, goal: Goal, want: Want = Want.INPUT_GRADIENT) -> Sequence[Tensor]:
        """Logits and gradients, in the search's precision."""
        dtype, meets_poles = self._runner.plan.search_type, self._runner.classifier.meets_poles
        logits, gradient, *for_weights = self._run(want, dtype, off_black(images) if meets_poles else images, *goal)
        return [self._runner.loss.read(logits), tamed(gradient, images) if meets_poles else gradient, *for_weights]

    def _run(self, want: Want, dtype: torch.dtype, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        if len(images) > self.size:
            parts = zip(*(tensor.split(self.size) for tensor in (images, *goal)), strict=True)
            columns = zip(*(self._run(want, dtype, *part) for part in parts), strict=True)
            joins: Sequence[Callable[..., Tensor]] = (torch.cat, torch.cat, partial(reduce, Tensor.add))
            return [join(column) for join, column in zip(joins, columns, strict=False)]
        return self._once(want, dtype, images, *goal)

    def _once(self, want: Want, dtype: torch.dtype, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        size = len(images) if self._runner.is_random else self.size  # nothing is compiled for one size
        with self._lock:
            if want not in self._bound:
                executor = self._runner.compiler.executor(Shape(dtype, self._batch, self._lanes))
                self._bound[want] = executor.bind(self.weights, want)
        results = self._bound[want](filled(images, size), *Goal(*goal).padded(size) if goal else ())
        self._runner.count(want, len(images))
        return results if len(images) == size else [*(part[: len(images)] for part in results[:2]), *results[2:]]


class Averaged(Passes):
    """Of a random model. Each gradient takes new draws.

    Logits always take the same few, so that two calls on batches of one length tell which points are better.
    """

    def _once(self, want: Want, dtype: torch.dtype, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        runner, once = self._runner, super()._once
        seed, draws = (
            (0, 2 * runner.draws_per_step) if want is Want.LOGITS else (next(runner.seeds), runner.draws_per_step)
        )
        results = (once(want, dtype, images, *goal) for _ in runner.draws(seed, draws))
        totals = reduce(lambda sums, each: [*map(torch.add, sums, each)], results)
        return [total / draws for total in totals]
