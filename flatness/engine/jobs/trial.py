"""A small measurement whose figures are known from the CPU. A worker proves its device with it."""

from collections.abc import Collection
from typing import get_args

import torch
from torch import nn

from flatness.engine.jobs.measurement import measure_split
from flatness.engine.model.torchscript import traced
from flatness.errors import FlatnessError
from flatness.inputs.datasets.split import Split
from flatness.schema.results import Gain, Measurement, Provenance
from flatness.schema.settings import Settings

SETTINGS = Settings(epsilon=0.03, worst_radius=0.02, normalize="none", allow_chance=True).resolved(64)
ROUNDING = 1e-4  # of a clean loss. TF32 errs by more.
SEARCH_TOLERANCE = 0.1  # of what a search adds to the loss. It may run in bfloat16, and from other random starts.


def trial(device: str, without: Collection[Gain]) -> Provenance:
    """Measure a traced model on `device` as a job would, and raise unless the CPU finds the same with no gains."""
    model, split = _subject()
    found = measure_split(model, split, SETTINGS, device=device, without=without)
    known = measure_split(model, split, SETTINGS.changed(precision="float32"), device="cpu", without=get_args(Gain))
    for name, ours, theirs, tolerance in _comparisons(found, known):
        if not abs(ours - theirs) <= tolerance:
            raise FlatnessError("worker_failed", f"{name} is {ours:.5g} on {device}, but {theirs:.5g} on the CPU.", 500)
    return found.provenance


def _subject() -> tuple[nn.Module, Split]:
    """The model is smooth, so that roundings cannot lead two searches far apart. The images are model-labelled."""
    with torch.random.fork_rng([]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        features = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Tanh(), nn.Conv2d(8, 8, 3), nn.Tanh(), nn.Flatten()
        model, images = nn.Sequential(*features, head := nn.Linear(128, 4)).eval(), torch.rand(64, 3, 8, 8)
        head.weight.mul_(30)  # confident, so that a wrong ν shows in the loss
        head.bias.sub_(model(images).mean(0))
        return traced(model, images), Split.of(images.numpy(), model(images).argmax(1).numpy())


def _comparisons(found: Measurement, known: Measurement) -> list[tuple[str, float, float, float]]:
    """Each is a name, the two values, and by how much they may differ."""
    assert found.average_flatness
    assert found.worst_flatness
    assert known.average_flatness
    assert known.worst_flatness
    clean = zip(found.per_example.clean_loss, known.per_example.clean_loss, strict=True)
    attack, worst = known.robust_loss.value - known.clean_loss.value, known.worst_flatness.value
    average = known.average_flatness
    return [
        *(("An example's clean loss", ours, theirs, ROUNDING) for ours, theirs in clean),
        ("The robust loss", found.robust_loss.value, known.robust_loss.value, SEARCH_TOLERANCE * attack),
        ("Worst-case flatness", found.worst_flatness.value, worst, SEARCH_TOLERANCE * worst),
        # Each device has its own draws of ν.
        ("Average-case flatness", found.average_flatness.value, average.value, 6 * average.monte_carlo_error),
    ]
