"""Does the model get the images in the form that it was trained on? If not, its accuracy shows it."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from flatness.engine.model.calling import normalization_tensors
from flatness.engine.probes.labels import check_labels
from flatness.engine.runner.runner import Runner
from flatness.engine.search.objective import as_images, as_pixels
from flatness.errors import FlatnessError
from flatness.inputs.datasets.split import FEWEST_PROBED, MOST_PROBED, Split
from flatness.schema.settings import NORMALIZATIONS, Normalization, Options

LOOKS = (FEWEST_PROBED, 128, MOST_PROBED)  # examples. An honest model is usually cleared at the first or second.
EVIDENCE = 3.5  # standard errors of the paired gain in accuracy


class Alternative(NamedTuple):
    """Another way to prepare the images, as a change to what the model is given now."""

    code: str
    advice: str
    prepare: Callable[[Tensor], Tensor]


def check_accuracy(runner: Runner, split: Split, options: Options) -> None:
    model = runner.at(runner.weights)

    def predict(images: Tensor) -> Tensor:
        return torch.cat(list(runner.map(model.logits, images.split(model.size)))).argmax(1)

    labels = torch.from_numpy(split.labels[: split.probed]).to(runner.weights.device)
    predictions, start = labels[:0], 0
    suspects: dict[Alternative, Tensor] = {}  # with the examples that each gets right
    for end in sorted({min(look, len(labels)) for look in LOOKS}):
        images = as_images(as_pixels(split.images[np.arange(start, end)], labels.device))
        predictions = torch.cat([predictions, predict(images)])
        right = predictions == labels[:end]
        if not start and not right.all():
            suspects = dict.fromkeys(_alternatives(images, options), right[:0])
        for suspect, before in list(suspects.items()):
            suspects[suspect] = torch.cat([before, predict(suspect.prepare(images)) == labels[start:end]])
            if _evidence(suspects[suspect], right) < (end / LOOKS[0]) ** 0.5 * 0.75:
                del suspects[suspect]
        # A broken model may do a little better on other images by accident.
        _refuse_if_bettered(
            suspects, right, 1 / runner.classes + (0.4 if options.allow_chance else 0.15), runner.is_random
        )
        at_chance = not options.allow_chance and _is_at_chance(
            predictions, labels[:end], runner.classes, end == len(labels)
        )
        is_last = end == len(labels)
        # While a normalisation is suspected, the predictions say nothing about the labels.
        doubts_labels = (
            not options.allow_chance
            and (is_last or not suspects)
            and check_labels(labels[:end], predictions, split.names)
        )
        if not (suspects or at_chance or doubts_labels):
            return
        start = end
    if at_chance:
        raise FlatnessError(
            "chance_accuracy",
            f"The model gets {right.float().mean():.0%} of {len(right)} clean images right, which is no better than "
            f"guessing among {runner.classes} classes. If it expects normalised images, that normalisation is "
            "missing: set `normalize`. Else check that the dataset, its channels and its label order (`classes`) are "
            "those of training. If this is meant (an untrained model), set `allow_chance`.",
        )


def _alternatives(images: Tensor, options: Options) -> Iterator[Alternative]:
    given_mean, given_std = normalization_tensors(options.normalize, images)
    if options.normalize == NORMALIZATIONS["none"]:
        return  # the request says that the images are right as they are

    def instead(normalization: Normalization, advice: str) -> Alternative:
        mean, std = normalization_tensors(normalization, images)
        return Alternative(
            "wrong_normalization" if options.normalize else "missing_normalization",
            advice,
            lambda images: (images - mean) / std * given_std + given_mean,
        )

    mean, std = ([round(value, 2) for value in of((0, 2, 3)).tolist()] for of in (images.mean, images.std))
    if options.normalize:
        yield instead(NORMALIZATIONS["none"], "without `normalize`: the model normalises them itself. Leave it out")
    fix = "the model expects normalised images, but that normalisation is not part of it. Set `normalize` to"
    if min(std) > 0 and len(std) <= 4:
        own = Normalization(mean=tuple(mean), std=tuple(std))
        yield instead(own, f"once normalised to mean {mean} and std {std}: {fix} the mean and std used in training")
    yield instead(NORMALIZATIONS["symmetric"], f"once scaled to [-1, 1]: {fix} the mean and std used in training")
    if max(abs(value - 0.5) for value in mean) > 0.1:  # else the dataset's own are much the same
        usual = Normalization(mean=(0.5,), std=(0.25,))
        yield instead(usual, f"once normalised as photographs are, near mean 0.5 and std 0.25: {fix} those of training")
    yield instead(NORMALIZATIONS["0-255"], f"once scaled to [0, 255]: {fix} '0-255'")
    if len(mean) == 3:
        advice = "with red and blue swapped: the model and the dataset disagree on RGB and BGR. Reverse one's channels"
        yield Alternative("channel_order", advice, lambda images: images.flip(1))


def _evidence(theirs: Tensor, ours: Tensor) -> float:
    """McNemar's statistic for `theirs` being right more often."""
    return float((theirs.sum() - ours.sum()) / (theirs != ours).sum().clamp_min(1).sqrt())


def _refuse_if_bettered(suspects: dict[Alternative, Tensor], right: Tensor, least: float, is_random: bool) -> None:
    if not suspects:
        return
    best = max(suspects, key=lambda suspect: int(suspects[suspect].sum()))
    ours, theirs = float(right.float().mean()), float(suspects[best].float().mean())
    if _evidence(suspects[best], right) > EVIDENCE and theirs > max(ours + 0.03, least):
        raise FlatnessError(
            best.code,
            f"The model gets {ours:.0%} of {len(right)} clean images right, but {theirs:.0%} {best.advice}. "
            "If the images are right as they are, set `normalize` to 'none'."
            + " A model that adds noise to its images also does better on brighter ones, which drown it."
            * is_random,
        )


def _is_at_chance(predictions: Tensor, labels: Tensor, classes: int, is_last_look: bool) -> bool:
    """Before the last look, whatever is not plainly better counts as chance, so that more examples are tried."""
    count, right = len(labels), int((predictions == labels).sum())
    # Always naming the commonest class beats 1 / classes without looking at any image.
    blind = float((predictions.bincount(minlength=classes) * labels.bincount(minlength=classes)).sum()) / count**2
    chance = max(1 / classes, blind) if count >= 100 and blind < 0.9 else 1 / classes
    luck = float(special.bdtrc(right - 1, count, chance))
    if count < 100:
        return luck > (0.3 if is_last_look else 1e-5)
    return luck > 1e-3 or right / count < min(1.75 * chance, chance + 0.075)
