"""What a job holds of a model's weights, and what it advises when they do not fit."""

import gc
import weakref

import pytest
import torch
from torch import nn

import flatness
from flatness.engine.jobs import experiment
from flatness.engine.model.layers import Layers
from flatness.engine.runner.passes import Passes
from flatness.engine.search import noise
from flatness.errors import out_of_memory
from tests.material import labelled_by, refused


def test_the_search_for_the_worst_shift_keeps_only_the_gradients_that_it_adds_up(monkeypatch):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 32), nn.ReLU(), nn.Linear(32, 10))
    gradients, seen, alive = Passes.gradients, [], []

    def watched(*args):
        results = gradients(*args)
        seen.extend(map(weakref.ref, results[2:]))
        alive.append(sum(each() is not None for each in seen))
        return results

    monkeypatch.setattr(Passes, "gradients", watched)
    gc.disable()
    try:
        flatness.measure(model, labelled_by(model, 8), epsilon=0.001, measures="worst_flatness", preset="thorough")
    finally:
        gc.enable()
    assert len(seen) > 40
    assert max(alive) <= 5


@pytest.mark.parametrize("wakes", [False, True])
@pytest.mark.parametrize("lanes", [(), (2,)])
def test_a_large_model_gets_the_same_noise_a_layer_at_a_time(monkeypatch, wakes, lanes):
    weights, layers = torch.randn(27), Layers(["weight", "bias"], [torch.Size([3, 2, 4]), torch.Size([3])])
    shifted, at_once, by_layer = torch.randn(*lanes, 27), *(noise.Noise(weights, layers, 0) for _ in range(2))
    expected = at_once.added_to(shifted, 0.1, 6, wakes=wakes)
    monkeypatch.setattr(noise, "MANY", 0)
    torch.testing.assert_close(by_layer.added_to(shifted, 0.1, 6, wakes=wakes), expected)


def test_the_advice_follows_what_the_memory_went_to(monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(experiment, "load", exhausted)
    small = nn.Sequential(nn.Flatten(), nn.Linear(432, 10))
    large = nn.Sequential(nn.Flatten(), nn.Linear(432, 2**14))
    with refused("out_of_memory", "the model, of 27 MiB", "GiB with flatness"):
        flatness.measure(large, labelled_by(small, 8), epsilon=0.001)
    assert "fewer examples" not in out_of_memory(2**30, 8 * 3 * 224**2).detail
    assert "fewer examples" in out_of_memory(2**25, 10_000 * 3 * 224**2).detail
