"""The two ways to run a pass: as an optimised program, or through the model as it was uploaded."""

import threading
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatness.engine.graph.cuda import Replayed
from flatness.engine.graph.onednn import use_onednn
from flatness.engine.graph.program import Program
from flatness.engine.graph.recording import record
from flatness.engine.model.classifier import Classifier
from flatness.engine.runner.goal import Goal

Forward = Callable[[Tensor, Tensor], Tensor]  # of weights and images
Pass = Callable[..., Sequence[Tensor]]  # of images and, for gradients, the two parts of a goal


class Want(IntEnum):
    """How many of (logits, gradient for the images, gradient for the weights) a pass returns."""

    LOGITS = 1
    INPUT_GRADIENT = 2
    BOTH_GRADIENTS = 3


def differentiate(logits: Tensor, goal: Goal, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not logits.requires_grad:
        return [torch.zeros_like(tensor) for tensor in inputs]
    # The slope is taken inside the sum because `grad_outputs` would import sympy, which takes half a second.
    return torch.autograd.grad((logits * goal.slope(logits.detach())).sum(), inputs, materialize_grads=True)


class Compiled:
    """`forward` and its gradients up to `most`, recorded for inputs shaped like these. `recorded` is what they gave."""

    def __init__(
        self, forward: Forward, weights: Tensor, images: Tensor, goal: Goal, most: Want, *, replay: bool
    ) -> None:
        def joint(weights: Tensor, images: Tensor, own: Tensor, rivals: Tensor) -> Sequence[Tensor]:
            logits, inputs = forward(weights, images), (images, weights)[: most - 1]
            self.recorded = [logits.detach(), *(differentiate(logits, Goal(own, rivals), inputs) if inputs else ())]
            return self.recorded

        with torch.enable_grad():
            inputs = weights.detach().requires_grad_(most is Want.BOTH_GRADIENTS), images.detach().requires_grad_()
            recording = record(joint, *inputs, *goal)
        if not recording.faithful:
            raise NotImplementedError("The backward pass writes through a view.")
        if images.is_cpu and torch.backends.mkldnn.is_available():
            use_onednn(recording.graph)
        wants = [want for want in Want if want <= most]
        self._programs = {want: Program(recording.graph, want, 1 if want is Want.LOGITS else 3) for want in wants}
        self._runs: dict[Want, Any] = {
            want: Replayed(program.run) if replay else program.run for want, program in self._programs.items()
        }

    def bind(self, weights: Tensor, want: Want) -> Pass:
        return partial(self._runs[want], *self._programs[want].prepare(weights))


class AsUploaded:
    """For a model whose operators depend on its input, or that did not survive lowering."""

    def __init__(self, classifier: Classifier, lock: threading.RLock) -> None:
        self._classifier, self._lock = classifier, lock

    def bind(self, weights: Tensor, want: Want) -> Pass:
        def run(*batch: Tensor) -> Sequence[Tensor]:
            if weights.ndim == 1:
                return self._run(weights, want, *batch)
            lanes = zip(weights, *(tensor.chunk(len(weights)) for tensor in batch), strict=True)
            results = [self._run(lane, want, *rest) for lane, *rest in lanes]
            return [torch.cat(parts) for parts in zip(*results, strict=True)]

        return run

    def _run(self, weights: Tensor, want: Want, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        classifier = self._classifier
        with self._lock, classifier.loaded(weights), torch.set_grad_enabled(want > Want.LOGITS):
            images = images.detach().requires_grad_(want > Want.LOGITS)
            logits = classifier(images)
            if want is Want.LOGITS:
                return [logits]
            if want is Want.INPUT_GRADIENT:
                return [logits.detach(), *differentiate(logits, Goal(*goal), [images])]
            gradient, *layers = differentiate(logits, Goal(*goal), [images, *classifier.parameters])
            return [logits.detach(), gradient, classifier.weight_gradient(layers)]
