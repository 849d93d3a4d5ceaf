"""`make gpu` runs these."""

import pytest
import torch

import flatness
from flatness.engine.devices import exact_arithmetic
from tests.engine.models import FAMILIES, built, in_form
from tests.engine.test_runner import assert_same_as_autograd
from tests.inputs.awkward import AS_CLEAN, BRANCHING, written
from tests.material import QUICK, TEST_DATA, figures

pytestmark = pytest.mark.gpu

OPTIONS = {"examples": 256, "epsilon": 0.1}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["live", "scripted", "traced", "exported", "stacked"])
def test_a_replayed_graph_computes_what_autograd_does(tmp_path, family, form):
    with exact_arithmetic(torch.device("cuda:0")), torch.enable_grad():
        model = built(family)
        assert_same_as_autograd(model, in_form(model, form, tmp_path), device="cuda:0", lanes=2 * (form == "stacked"))


@pytest.mark.parametrize("kind", [kind for kind in AS_CLEAN if kind not in BRANCHING])
def test_a_roundabout_export_is_measured_as_on_the_cpu(tmp_path, kind):
    model = written(AS_CLEAN[kind], tmp_path)
    cpu, gpu = (flatness.measure(model, TEST_DATA, device=d, **QUICK) for d in ("cpu", "cuda"))
    assert gpu.per_example.clean_loss == pytest.approx(cpu.per_example.clean_loss, abs=1e-4)
    assert gpu.robust_loss.value == pytest.approx(cpu.robust_loss.value, rel=0.02)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_gpu_finds_what_the_cpu_finds(late, precision):
    cpu, gpu = (flatness.measure(late, TEST_DATA, device=d, precision=precision, **OPTIONS) for d in ("cpu", "cuda"))
    assert {"cuda_graphs", "stacking"} <= {*gpu.provenance.gains}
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
