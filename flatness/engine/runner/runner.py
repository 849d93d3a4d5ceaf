"""The model runner: it lowers the model, checks the result against the upload, and spreads passes over the cores."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flatness.engine.graph.lowered import Lowered
from flatness.engine.graph.recording import Recording
from flatness.engine.model.classifier import Classifier, filled
from flatness.engine.runner.engines import AsUploaded, Compiled, Forward, Pass, Want
from flatness.engine.runner.goal import Goal
from flatness.engine.runner.plan import Plan
from flatness.errors import is_out_of_memory

Item = TypeVar("Item")
Value = TypeVar("Value")

log = logging.getLogger(__name__)


class Differentiable(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    leaves: list[Tensor]
    flattened: Callable[[Sequence[Tensor]], Tensor]  # the leaves' gradients as one vector


class Runner:
    """`images` are some examples to record and check the model with."""

    def __init__(self, classifier: Classifier, images: Tensor, plan: Plan) -> None:
        self.classifier, self.weights, self.layers = classifier, classifier.weights, classifier.layers
        self.passes: Counter[Want] = Counter()  # examples that each kind of pass has taken
        self.on_pass: Callable[[Want, int], None] = lambda want, examples: None
        self.plan, self._images = plan, images
        self._lock = threading.RLock()
        self._pool: ThreadPoolExecutor | None = None
        self._recordings: dict[int, Recording] = {}
        self._engines: dict[tuple[torch.dtype, int, int], Compiled | AsUploaded] = {}
        with torch.no_grad():
            self.classes = classifier(images[:2]).shape[1]
        self.lowered = isinstance(self.engine(torch.float32, plan.batch, 0), Compiled)
        if not self.lowered:
            self.plan = Plan(
                max(plan.batch, min(16, len(images))), cores_per_thread=plan.threads * plan.cores_per_thread
            )
        elif not isinstance(self.engine(plan.search_type, plan.batch, 0), Compiled):
            self.plan = replace(plan, search_type=torch.float32)
            self._engines.clear()  # the float32 one was compiled for scoring alone

    def at(self, weights: Tensor, batch: int | None = None) -> "Passes":
        """The model under `weights`. A matrix of them gives each of its rows the next `batch` examples of a pass."""
        return Passes(self, weights, batch or self.plan.batch)

    def lanes(self, batch: int) -> int:
        """How many ν, each for `batch` examples, one pass should take."""
        return max(min(self.plan.batch // batch, self.plan.stacked_weights // max(len(self.weights), 1)), 1)

    def map(self, work: Callable[[Item], Value], items: Iterable[Item]) -> Iterator[Value]:
        """`work` on each item, side by side on a CPU. Results come in order, and only a few are held at once."""
        if self._pool is None:
            yield from map(work, items)
            return
        started: deque[Future[Value]] = deque()
        for item in items:
            started.append(self._pool.submit(work, item))
            if len(started) > 2 * self.plan.threads:
                yield started.popleft().result()
        while started:
            yield started.popleft().result()

    @contextmanager
    def running(self) -> Iterator[None]:
        before, cores = torch.get_num_threads(), self.plan.cores_per_thread
        if self.plan.threads > 1:
            self._pool = ThreadPoolExecutor(self.plan.threads, initializer=_start_thread, initargs=(cores,))
        torch.set_num_threads(cores)
        try:
            yield
        finally:
            if self._pool is not None:
                self._pool.shutdown(cancel_futures=True)
            torch.set_num_threads(before)

    def count(self, want: Want, examples: int) -> None:
        with self._lock:
            self.passes[want] += examples
            self.on_pass(want, examples)

    @contextmanager
    def differentiable(self, batch: int) -> Iterator[Differentiable]:
        """The model under its own weights, for autograd to differentiate as often as it likes."""
        if self.lowered:
            weights = self.weights.detach().requires_grad_()
            yield Differentiable(partial(self._forward(torch.float32, batch, 0), weights), [weights], itemgetter(0))
        else:
            with self._lock:
                yield Differentiable(self.classifier, self.classifier.parameters, self.classifier.weight_gradient)

    def engine(self, dtype: torch.dtype, batch: int, lanes: int) -> Compiled | AsUploaded:
        """`lanes` is the number of stacked weights, or 0 for a single vector."""
        with self._lock:
            key = dtype, batch, lanes
            if key not in self._engines:
                try:
                    self._engines[key] = self._compiled(*key)
                except Exception as error:  # an operator that defeats a rewrite only makes the job slower
                    if is_out_of_memory(error):
                        raise
                    log.debug("The model runs as uploaded for %s", key, exc_info=True)
                    self._engines[key] = AsUploaded(self.classifier, self._lock)
            return self._engines[key]

    def _forward(self, dtype: torch.dtype, batch: int, lanes: int) -> Forward:
        with self._lock:
            if batch not in self._recordings:
                self._recordings[batch] = self.classifier.recorded(filled(self._images[:batch], batch))
        if not self._recordings[batch].faithful:
            raise NotImplementedError("The model's operators depend on its input.")
        lowered = Lowered(self._recordings[batch].graph, dtype, channels_last=not lanes)

        def single(weights: Tensor, images: Tensor) -> Tensor:
            return lowered(images, self.layers.split(weights))

        def stacked(weights: Tensor, images: Tensor) -> Tensor:
            logits: Tensor = torch.vmap(single)(weights, images.unflatten(0, (lanes, batch)))
            return logits.flatten(0, 1)

        return stacked if lanes else single

    def _compiled(self, dtype: torch.dtype, batch: int, lanes: int) -> Compiled:
        """Raises unless the program agrees with the upload, on other images and weights than were recorded."""
        size = batch * max(lanes, 1)
        images = filled(self._images[-size:].flip(0, 3), size).contiguous(memory_format=torch.channels_last)
        weights = self.weights * (1 + torch.arange(len(self.weights), device=images.device).sin() / 100)
        weights = weights.repeat(lanes, 1) if lanes else weights
        goal = Goal.of(torch.arange(size, device=images.device) % self.classes, self.classes)
        is_exact, is_searched = dtype == torch.float32, dtype == self.plan.search_type
        most = Want.BOTH_GRADIENTS if is_searched else Want.LOGITS
        compiled = Compiled(self._forward(dtype, batch, lanes), weights, images, goal, most, replay=self.plan.replay)
        found = compiled.bind(weights, most)(images, *goal if is_searched else ())
        (logits,) = AsUploaded(self.classifier, self._lock).bind(weights, Want.LOGITS)(images)
        # A ReLU that rounding tips the other way changes a gradient by far more than it changes the logits.
        _require_close(found, [logits, *compiled.recorded[1:]], (1e-4, 0.05, 0.05) if is_exact else (0.05, 0.4, 0.4))
        compiled.recorded = []
        return compiled


class Passes:
    """Passes through the model under fixed weights, for up to `size` examples each."""

    def __init__(self, runner: Runner, weights: Tensor, batch: int) -> None:
        self._runner, self._weights, self._batch = runner, weights, batch
        self._lanes = len(weights) if weights.ndim == 2 else 0
        self.size = batch * max(self._lanes, 1)
        self._lock = threading.Lock()
        self._bound: dict[Want, Pass] = {}

    def logits(self, images: Tensor) -> Tensor:
        """Always in float32."""
        return self._run(Want.LOGITS, torch.float32, images)[0]

    def gradients(self, images: Tensor, goal: Goal, want: Want = Want.INPUT_GRADIENT) -> Sequence[Tensor]:
        """Logits and gradients, in the search's precision."""
        return self._run(want, self._runner.plan.search_type, images, *goal.padded(self.size))

    def _run(self, want: Want, dtype: torch.dtype, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        with self._lock:
            if want not in self._bound:
                self._bound[want] = self._runner.engine(dtype, self._batch, self._lanes).bind(self._weights, want)
        results = self._bound[want](filled(images, self.size), *goal)
        self._runner.count(want, len(images))
        return results if len(images) == self.size else [*(part[: len(images)] for part in results[:2]), *results[2:]]


def _start_thread(cores: int) -> None:
    torch.set_num_threads(cores)
    torch.set_grad_enabled(False)


def _require_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerances: Sequence[float]) -> None:
    for ours, theirs, tolerance in zip(found, expected, tolerances, strict=False):
        ours, theirs = ours.nan_to_num(0, 0, 0), theirs.nan_to_num(0, 0, 0)
        if ours.shape != theirs.shape or (ours - theirs).norm() > tolerance * theirs.norm():
            raise ArithmeticError(f"The lowered model is off by {(ours - theirs).norm() / theirs.norm():.2g}.")
