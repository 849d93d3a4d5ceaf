"""An executor for each shape of batch: the quickest one that agrees with the model as it was uploaded."""

import logging
import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from flatness.engine.graph.lowered import Lowered
from flatness.engine.graph.poles import off_black
from flatness.engine.graph.recording import Recording
from flatness.engine.model.batches import filled
from flatness.engine.model.calling import Call
from flatness.engine.model.classifier import Classifier
from flatness.engine.model.randomness import CALLS, reseed
from flatness.engine.runner.executors import Compiled, Executor, Forward, InTurn, Rerecorded, Want
from flatness.engine.runner.goal import Goal, Loss
from flatness.engine.runner.plan import Plan
from flatness.errors import is_out_of_memory, last_line
from flatness.schema.results import Gain

GIVEN_UP_IN_TURN: tuple[Gain, ...] = ("cuda_graphs", "onednn", "interpreter")

log = logging.getLogger(__name__)


class Shape(NamedTuple):
    dtype: torch.dtype
    batch: int
    lanes: int = 0  # the number of stacked weights, or 0 for a single vector

    def __str__(self) -> str:
        stacked = f"{self.lanes} × " if self.lanes else ""
        return f"Batches of {stacked}{self.batch} in {str(self.dtype).removeprefix('torch.')}"


class UnwantedFallback(Exception):
    """Under FLATNESS_STRICT, so that a test cannot pass by a slower way than the one that it means to try."""


class Compiler:
    """`images` are some examples to record and check the model with. `plan` becomes what the model allows."""

    def __init__(self, classifier: Classifier, loss: Loss, images: Tensor, plan: Plan) -> None:
        self.classifier, self.loss, self.plan, self._images = classifier, loss, plan, images
        self.fallbacks: list[str] = []
        self._lock = threading.RLock()
        self._recordings: dict[int, Recording] = {}
        self._executors: dict[Shape, Executor] = {}
        self.is_static, self._has_gradient, self._cause = True, False, ""
        if classifier.is_random:
            self._prepare_for_randomness()
            return
        if isinstance(self.executor(Shape(torch.float32, plan.batch)), Rerecorded):
            self.is_static, self.plan = False, plan.in_python()
        elif isinstance(self.executor(Shape(plan.search_type, plan.batch)), Rerecorded):
            self.plan = replace(plan, search_type=torch.float32)
            self.fallbacks[-1] = f"The search ran in float32, not in bfloat16 ({self._cause})."
            self._executors.clear()  # the float32 one was compiled for scoring alone
        if not self._has_gradient and (fault := self._fault_of_recording()):
            classifier.give_up_recording()
            self.is_static, self.plan, self._executors, self.fallbacks = False, plan.in_python(), {}, []
            self._fall_back("Gradients were taken by plain autograd on the model itself, which is slow", fault)

    @property
    def is_lowered(self) -> bool:
        return self.is_static and not any(isinstance(each, Rerecorded) for each in self._executors.values())

    def executor(self, shape: Shape) -> Executor:
        with self._lock:
            if shape not in self._executors:
                self._executors[shape] = self._quickest(shape)
            return self._executors[shape]

    def forward(self, shape: Shape) -> Forward:
        with self._lock:
            if shape.batch not in self._recordings:
                images = filled(self._images[: shape.batch], shape.batch).detach().contiguous().requires_grad_()
                with self.classifier.loaded(self.classifier.weights):
                    self._recordings[shape.batch] = self.classifier.recorded(images)
        lowered = Lowered(self._recordings[shape.batch].reusable(), shape.dtype, channels_last=not shape.lanes)

        def single(weights: Tensor, images: Tensor) -> Tensor:
            return lowered(images, self.classifier.layers.split(weights))

        def stacked(weights: Tensor, images: Tensor) -> Tensor:
            logits: Tensor = torch.vmap(single)(weights, images.unflatten(0, (shape.lanes, shape.batch)))
            return logits.flatten(0, 1)

        return stacked if shape.lanes else single

    def _prepare_for_randomness(self) -> None:
        """A recording holds one draw. Recording each pass is slow, so that is only for what autograd would miss."""
        classifier, call = self.classifier, self.classifier.call
        self.is_static, self.plan = False, replace(self.plan, batch=self.plan.largest_batch).in_python()
        if classifier.has_steps or classifier.meets_poles:
            return
        logits, gradients = self._draws(call)
        if not all(map(_points_anywhere, gradients)):
            return
        classifier.give_up_recording()
        # Mending takes most of a small call's time. A model that fails without it keeps it.
        with suppress(ArithmeticError, RuntimeError):
            require_close(self._draws(bare := replace(call, mends=False)), (logits, gradients), (1e-5, 1e-5))
            classifier.call = bare

    def _draws(self, call: Call) -> list[Tensor]:
        """A random model's logits, and its gradients for the images, by draw."""
        _, images, goal = self._example(2)
        images, draws = images.contiguous().requires_grad_(), []
        for seed in range(CALLS):
            reseed(seed, images.device)
            with torch.enable_grad():
                draws.append((logits := call(images), *self.loss.gradients(logits, goal, [images])))
        return [torch.stack(column).detach() for column in zip(*draws, strict=True)]

    def _quickest(self, shape: Shape) -> Executor:
        slowest = Rerecorded(self.classifier, self.loss, shape.dtype)
        if not self.is_static:
            return slowest
        gains, cause = [gain for gain in GIVEN_UP_IN_TURN if gain in self.plan.gains], None
        for lost in (lost for count in range(len(gains) + 1) for lost in combinations(gains, count)):
            try:
                compiled = self._compiled(shape, [gain for gain in gains if gain not in lost])
            except Exception as error:  # an operator that defeats a rewrite only makes the job slower
                if is_out_of_memory(error):
                    raise
                cause = cause or error
                continue
            if cause:
                self._fall_back(f"{shape} ran without {' and '.join(lost)}", cause)
            return compiled
        assert cause
        if shape.lanes:
            self._fall_back(f"{shape} ran without stacking", cause)
            return InTurn(self.executor(shape._replace(lanes=0)))
        self._fall_back(f"{shape} were recorded anew for each pass, which is slow", cause)
        return slowest

    def _fall_back(self, what: str, cause: Exception) -> None:
        self._cause = last_line(cause)
        self.fallbacks.append(f"{what} ({self._cause}).")
        if os.environ.get("FLATNESS_STRICT"):
            raise UnwantedFallback(self.fallbacks[-1]) from cause
        log.debug(what, exc_info=cause)

    def _fault_of_recording(self) -> Exception | None:
        """Why not even a recording of each pass can stand for the model. It is asked once, for every pass alike."""
        classifier, (weights, images, goal) = self.classifier, self._example(min(self.plan.batch, 4))
        try:
            executor = Rerecorded(classifier, self.loss, torch.float32)
            logits, gradient, _ = executor.bind(weights, Want.BOTH_GRADIENTS)(images, *goal)
            with classifier.loaded(weights), torch.enable_grad():
                own = classifier(images := images.detach().contiguous().requires_grad_())
                require_close([logits], [own.detach()], [1e-4])
                if not _points_anywhere(gradient) and _points_anywhere(*self.loss.gradients(own, goal, [images])):
                    return ArithmeticError("Its recording has no gradient for the images")
        except Exception as error:  # whatever defeats the recorder only makes the job slower
            if is_out_of_memory(error):
                raise
            return error
        return None

    def _example(self, size: int) -> tuple[Tensor, Tensor, Goal]:
        """Other weights and images than were recorded."""
        weights, classes = self.classifier.weights, self.classifier.classes
        images = filled(self._images[-size:].flip(0, 3), size).contiguous(memory_format=torch.channels_last)
        images = off_black(images) if self.classifier.meets_poles else images
        weights = (
            torch.arange(len(weights), dtype=weights.dtype, device=images.device).sin_().div_(100).add_(1).mul_(weights)
        )
        return weights, images, Goal.of(torch.arange(size, device=images.device) % classes, classes)

    def _compiled(self, shape: Shape, gains: Sequence[Gain]) -> Compiled:
        """Raises unless the program agrees with the upload."""
        classifier, (row, images, goal) = self.classifier, self._example(shape.batch * max(shape.lanes, 1))
        weights = row.repeat(shape.lanes, 1) if shape.lanes else row
        is_searched = shape.dtype == self.plan.search_type
        moves_weights = shape.batch == self.plan.batch and not shape.lanes  # the joint ascent has no other shape
        most = Want.LOGITS if not is_searched else Want.BOTH_GRADIENTS if moves_weights else Want.INPUT_GRADIENT
        compiled = Compiled(self.forward(shape), self.loss, (weights, images, goal), most, gains)
        # Each kind of pass is a CUDA graph of its own, whose capture must fail here if anywhere.
        wants = [want for want in Want if want == most or (want < most and "cuda_graphs" in gains)]
        found = [compiled.bind(weights, want)(images, *goal if want > Want.LOGITS else ()) for want in wants]
        with classifier.loaded(row):
            expected = [classifier(images), *compiled.recorded[1:]]
        # A ReLU that rounding tips the other way changes a gradient by far more than it changes the logits.
        for results in found:
            require_close(results, expected, (1e-4, 0.05, 0.05) if shape.dtype == torch.float32 else (0.05, 0.4, 0.4))
        self._has_gradient |= is_searched and _points_anywhere(compiled.recorded[1])
        compiled.recorded = []
        return compiled


def _points_anywhere(gradient: Tensor) -> bool:
    return bool(gradient.nan_to_num(0, 0, 0).any())


def require_close(found: Sequence[Tensor], expected: Sequence[Tensor], tolerances: Sequence[float]) -> None:
    for ours, theirs, tolerance in zip(found, expected, tolerances, strict=False):
        if ours.shape != theirs.shape:
            raise ArithmeticError(f"The lowered model gives the shape {[*ours.shape]}, not {[*theirs.shape]}")
        parts = zip(_finite_parts(ours), _finite_parts(theirs), strict=True)
        gap, length = torch.stack([torch.stack([(our - their).norm(), their.norm()]) for our, their in parts]).norm(
            dim=0
        )
        if gap > tolerance * length:
            raise ArithmeticError(f"The lowered model is off by {gap / length:.2g}")


def _finite_parts(tensor: Tensor) -> Iterator[Tensor]:
    """One at a time, as a gradient may be as large as the weights."""
    return (part.nan_to_num(0, 0, 0) for part in tensor.flatten().split(2**22))
