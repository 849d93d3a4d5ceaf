"""`make gpu` runs these."""

import pytest
import torch

import flatness
from tests.engine.models import FAMILIES, built
from tests.engine.test_runner import assert_same_as_autograd
from tests.material import TEST_DATA, figures

pytestmark = pytest.mark.gpu

OPTIONS = {"examples": 256, "epsilon": 0.1}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("lanes", [0, 2])
def test_a_replayed_graph_computes_what_autograd_does(monkeypatch, family, lanes):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    assert_same_as_autograd(built(family), built(family), device="cuda", lanes=lanes)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_gpu_finds_what_the_cpu_finds(late, precision):
    cpu, gpu = (flatness.measure(late, TEST_DATA, device=d, precision=precision, **OPTIONS) for d in ("cpu", "cuda"))
    assert gpu.provenance.lowered
    assert gpu.provenance.search_precision == precision
    assert gpu.per_example.clean_loss == pytest.approx(cpu.per_example.clean_loss, abs=1e-4)  # TF32 would miss this
    assert gpu.robust_loss.value == pytest.approx(cpu.robust_loss.value, rel=0.01)
    assert gpu.worst_flatness.perturbed_loss == pytest.approx(cpu.worst_flatness.perturbed_loss, rel=0.02)
    assert abs(gpu.average_flatness.value - cpu.average_flatness.value) < 5 * cpu.average_flatness.monte_carlo_error


def test_the_same_seed_gives_the_same_figures_and_radius_zero_gives_zero(late):
    first, second = (flatness.measure(late, TEST_DATA, average_radius=0, **OPTIONS) for _ in range(2))
    assert first.provenance.device.startswith("cuda")
    assert figures(first) == figures(second)
    assert first.average_flatness.value == 0


def test_a_live_model_stays_on_its_device(network):
    flatness.measure(network.cuda(), TEST_DATA, device="cpu", measures="robust_loss", examples=8, epsilon=0.1)
    assert all(parameter.is_cuda for parameter in network.parameters())
