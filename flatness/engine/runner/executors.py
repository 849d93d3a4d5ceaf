"""The ways to run a pass. Each evaluates a recording of the model through `Lowered`, so all compute one thing.

Only a model that cannot be recorded is left to plain autograd, and then in every pass.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from flatness.engine.graph.cuda import Replayed
from flatness.engine.graph.interpreter import interpreted
from flatness.engine.graph.lowered import Lowered
from flatness.engine.graph.onednn import use_onednn
from flatness.engine.graph.program import Program, generated
from flatness.engine.graph.recording import record
from flatness.engine.model.classifier import Classifier
from flatness.engine.runner.goal import Goal, Loss
from flatness.schema.results import Gain

Forward = Callable[[Tensor, Tensor], Tensor]  # of weights and images
Pass = Callable[..., Sequence[Tensor]]  # of images and, for gradients, the two parts of a goal


class Want(IntEnum):
    """How many of (logits, gradient for the images, gradient for the weights) a pass returns."""

    LOGITS = 1
    INPUT_GRADIENT = 2
    BOTH_GRADIENTS = 3


class Executor(Protocol):
    def bind(self, weights: Tensor, want: Want) -> Pass: ...


class Compiled:
    """`forward` and its gradients up to `most`, recorded for inputs like `example`: weights, images and a goal.

    `recorded` is what they gave. With no `gains` the passes run as plain `torch.fx` code.
    """

    def __init__(
        self, forward: Forward, loss: Loss, example: tuple[Tensor, Tensor, Goal], most: Want, gains: Collection[Gain]
    ) -> None:
        def joint(weights: Tensor, images: Tensor, own: Tensor, rivals: Tensor) -> Sequence[Tensor]:
            logits, inputs = forward(weights, images), (images, weights)[: most - 1]
            self.recorded = [logits.detach(), *(loss.gradients(logits, Goal(own, rivals), inputs) if inputs else ())]
            return self.recorded

        weights, images, goal = example
        with torch.enable_grad():
            inputs = weights.detach().requires_grad_(most is Want.BOTH_GRADIENTS), images.detach().requires_grad_()
            graph = record(joint, *inputs, *goal).reusable()
        if "onednn" in gains:
            use_onednn(graph)
        as_function = interpreted if "interpreter" in gains else generated
        wants = [want for want in Want if want <= most]
        self._programs = {want: Program(graph, want, 1 if want is Want.LOGITS else 3, as_function) for want in wants}
        self._runs: dict[Want, Any] = {
            want: Replayed(program.run) if "cuda_graphs" in gains else program.run
            for want, program in self._programs.items()
        }

    def bind(self, weights: Tensor, want: Want) -> Pass:
        return partial(self._runs[want], *self._programs[want].prepare(weights))


@dataclass(frozen=True)
class InTurn:
    """Stacked weights, one row after the other."""

    single: Executor

    def bind(self, weights: Tensor, want: Want) -> Pass:
        lanes = [self.single.bind(row, want) for row in weights]

        def run(*batch: Tensor) -> Sequence[Tensor]:
            parts = zip(lanes, *(tensor.chunk(len(lanes)) for tensor in batch), strict=True)
            results = zip(*(lane(*part) for lane, *part in parts), strict=True)
            return [join(each) for join, each in zip((torch.cat, torch.cat, torch.stack), results, strict=False)]

        return run


@dataclass(frozen=True)
class Rerecorded:
    """Records the model anew for each pass: for one whose operators depend on its input, or that will not compile."""

    classifier: Classifier
    loss: Loss
    product_type: torch.dtype

    def bind(self, weights: Tensor, want: Want) -> Pass:
        return partial(self._run, weights, want)

    def forward(self, images: Tensor) -> Tensor:
        """Under the weights that the classifier has `loaded`."""
        if not self.classifier.is_recordable:
            return self.classifier(images)
        graph = self.classifier.recorded(images).graph
        # Unfolded, float32 rounds as the upload does, so any difference between them is the recording's.
        lowered = Lowered(graph, self.product_type, folds=self.product_type != torch.float32)
        return lowered(images, self.classifier.layer_tensors)

    def _run(self, weights: Tensor, want: Want, images: Tensor, *goal: Tensor) -> Sequence[Tensor]:
        classifier = self.classifier
        with classifier.loaded(weights), torch.set_grad_enabled(want > Want.LOGITS):
            if want is Want.LOGITS:
                return [classifier(images)]
            images = images.detach().contiguous().requires_grad_()
            logits, leaves = self.forward(images), classifier.parameters if want is Want.BOTH_GRADIENTS else []
            gradient, *layers = self.loss.gradients(logits, Goal(*goal), [images, *leaves])
            return [logits.detach(), gradient, *([classifier.weight_gradient(layers)] if want > 2 else [])]
