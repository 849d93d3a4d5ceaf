"""The model runner: passes under any weights, spread over the cores."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import count
from operator import itemgetter
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from flatness.engine.model.classifier import Classifier
from flatness.engine.model.randomness import reseed
from flatness.engine.runner.compiler import Compiler, Shape
from flatness.engine.runner.executors import Rerecorded, Want
from flatness.engine.runner.goal import Loss
from flatness.engine.runner.passes import FIRST_DRAWS, Averaged, Passes
from flatness.engine.runner.plan import Plan

Item = TypeVar("Item")
Value = TypeVar("Value")


class Differentiable(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    leaves: list[Tensor]
    flattened: Callable[[Sequence[Tensor]], Tensor]  # the leaves' gradients as one vector


class Runner:
    """`images` are some examples to record and check the model with."""

    def __init__(self, classifier: Classifier, loss: Loss, images: Tensor, plan: Plan, seed: int = 0) -> None:
        self.classifier, self.weights, self.layers = classifier, classifier.weights, classifier.layers
        self.loss, self.classes, self.is_random = loss, classifier.classes, classifier.is_random
        self.draws_per_step = FIRST_DRAWS
        self.most_sharing: int | None = None  # examples in a call whose draw counts for a figure, once that is known
        self.seeds = count((seed << 20) + 1)  # for a random model's draws. It has only one thread.
        self.compiler = Compiler(classifier, loss, images, plan)
        self.plan = self.compiler.plan
        self.passes: Counter[Want] = Counter()  # examples that each kind of pass has taken
        self.on_pass: Callable[[Want, int], None] = lambda want, examples: None
        self._lock = threading.Lock()
        self._pool: ThreadPoolExecutor | None = None

    def at(self, weights: Tensor, batch: int | None = None) -> Passes:
        """The model under `weights`. A matrix of them gives each of its rows the next `batch` examples of a pass."""
        kind = Averaged if self.is_random else Passes
        return kind(self, weights, min(batch or self.plan.batch, self.plan.largest_batch))

    def lanes(self, batch: int) -> int:
        """How many ν, each for `batch` examples, one pass should take."""
        room = self.plan.stacked_weights if "stacking" in self.plan.gains else 0
        return max(min(self.plan.batch // batch, room // max(len(self.weights), 1)), 1)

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

    def draws(self, seed: int, number: int) -> Iterator[None]:
        """Each turn of the loop gives a random model another draw. Any other model needs only one."""
        for draw in range(number if self.is_random else 1):
            if self.is_random:
                reseed(hash((seed, draw)) % 2**32, self.weights.device)
            yield

    @contextmanager
    def differentiable(self, batch: int) -> Iterator[Differentiable]:
        """The model under its own weights, for autograd to differentiate as often as it likes."""
        classifier = self.classifier
        if self.compiler.is_static:
            weights = self.weights.detach().requires_grad_()
            forward = partial(self.compiler.forward(Shape(torch.float32, batch)), weights)
            yield Differentiable(forward, [weights], itemgetter(0))
        else:
            with classifier.loaded(self.weights):
                executor = Rerecorded(classifier, self.loss, torch.float32)
                yield Differentiable(executor.forward, classifier.parameters, classifier.weight_gradient)


def _start_thread(cores: int) -> None:
    torch.set_num_threads(cores)
    torch.set_grad_enabled(False)
