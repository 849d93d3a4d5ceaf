"""Is the model a function of one image, and a fixed one?"""

import torch
from torch import Tensor

from flatness.engine.model.classifier import Classifier
from flatness.engine.model.randomness import calls_to_see, reseed
from flatness.errors import FlatnessError


def check_behaviour(classifier: Classifier, images: Tensor, *, may_be_random: bool) -> bool:
    """Returns whether it is random. Needs two images or more."""
    logits, *repeats = [classifier(images) for _ in calls_to_see(images.device)]
    require_finite(logits)
    tolerance = 1e-4 * (logits - logits.mean(1, keepdim=True)).abs().max() + 1e-6 * logits.abs().max()

    def differ(first: Tensor, second: Tensor) -> bool:
        return bool((first - second).abs().max() > tolerance)

    def on_one_draw(images: Tensor) -> Tensor:
        reseed(0, images.device)
        return classifier(images)

    is_random = bool(repeats and may_be_random) or any(differ(each, logits) for each in repeats or [classifier(images)])
    if is_random and not may_be_random:
        raise FlatnessError(
            "random_output",
            "The model's output is random: the same images gave different scores, so a search would chase noise. "
            "Call `model.eval()` before exporting, to switch dropout off, and remove any random transform. "
            "If it is a randomised defence, set `randomised`.",
        )
    call, logits = (on_one_draw, on_one_draw(images)) if is_random else (classifier, logits)
    others = torch.cat([images[:1], images[1:].flip(0, 3) / 2])
    # A model with a generator of its own cannot be made to repeat a draw.
    if differ(call(others)[0], logits[0]) and not (is_random and differ(call(images), logits)):
        raise FlatnessError(
            "batch_dependent_model",
            "An example's output changes with the rest of its batch, so this model was traced or exported in training "
            "mode, or takes a softmax or a statistic across the batch. Call `model.eval()` before exporting.",
        )
    if classifier.uses_batch_statistics:
        raise FlatnessError(
            "batch_dependent_model",
            "A batch norm uses its batch's statistics, so this model was traced or exported in training mode. "
            "Call `model.eval()` before exporting.",
        )
    return is_random


def require_movable_weights(classifier: Classifier) -> None:
    if classifier.has_constant_weights:
        raise FlatnessError(
            "frozen_weights",
            "The model's weights are constants in its graph, as after `torch.jit.freeze`, `optimize_for_inference` "
            "or tracing a function, so they cannot be perturbed. Export the module itself, without freezing, "
            "or ask for the measure `robust_loss` alone.",
        )
    if classifier.is_frozen:
        raise FlatnessError(
            "frozen_weights",
            "`fixed_layers` names every layer that ν could move, so there is no flatness to measure. "
            "Name fewer, or ask for the measure `robust_loss` alone.",
        )


def require_finite(logits: Tensor) -> None:
    if not logits.isfinite().all():
        raise FlatnessError(
            "non_finite_output",
            "The model's scores are NaN or infinite on the dataset's own images. "
            "Look for a division by zero or a diverged layer, and check that it takes images in [0, 1].",
        )
