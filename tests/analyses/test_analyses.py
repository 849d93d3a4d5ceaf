import numpy as np
import pytest
import torch
from torch import nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy

import flatness
from benchmarks.protocol import Protocol
from flatness.schema.figures import Estimate
from tests.material import QUICK, TEST_DATA, labelled_by, refused, small_cnn

ANY_MODEL = {"allow_chance": True, "normalize": "none", "epsilon": 0.03}


@pytest.mark.parametrize("seed", range(3))
def test_the_hessian_matches_an_exact_decomposition(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.Tanh(), nn.Flatten(), nn.Linear(48, 6), nn.SiLU(), nn.Linear(6, 3))
    images, labels = torch.rand(50, 1, 6, 6), torch.arange(50) % 3
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}

    def loss(vector):
        parts = vector.split([shape.numel() for shape in shapes.values()])
        weights = {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        return cross_entropy(functional_call(model, weights, images), labels)

    vector = nn.utils.parameters_to_vector(model.parameters()).detach()
    exact = torch.linalg.eigvalsh(torch.autograd.functional.hessian(loss, vector, vectorize=True)).numpy()
    found = flatness.measure(model, (images, labels), measures="hessian", **ANY_MODEL).hessian
    assert found.largest == pytest.approx(exact[-1], rel=0.01)
    assert found.smallest == pytest.approx(exact[0], rel=0.05)
    assert found.trace == pytest.approx(exact.sum(), rel=0.15)
    assert abs(found.trace - exact.sum()) < 4 * found.trace_error + 1e-4
    assert found.convexity == pytest.approx(-exact[0] / exact[-1], rel=0.05)


def test_a_landscapes_centre_is_the_robust_loss_and_its_ends_are_the_radius(network):
    measured = flatness.measure(network, TEST_DATA, measures="robust_loss", **QUICK)
    found = flatness.landscape(network, TEST_DATA, points=5, directions=3, **QUICK)
    assert found.steps == [-1, -0.5, 0, 0.5, 1]
    assert found.losses[2] == pytest.approx(measured.robust_loss.value, rel=1e-9)
    assert found.clean_losses[2] == pytest.approx(measured.clean_loss.value, rel=1e-6)
    assert all(robust > clean for robust, clean in zip(found.losses, found.clean_losses, strict=True))
    assert found.losses[0] > found.losses[1] > found.losses[2] < found.losses[3] < found.losses[4]
    assert found.standard_errors[2] == pytest.approx(0, abs=1e-9)


def test_an_adversarial_direction_rises_as_the_worst_case_does(network):
    worst = flatness.measure(network, TEST_DATA, worst_radius=0.01, **QUICK).worst_flatness
    found = flatness.landscape(
        network, TEST_DATA, direction="adversarial", length=0.01, directions=2, points=5, **QUICK
    )
    assert found.losses[-1] == pytest.approx(worst.perturbed_loss, rel=0.1)


def test_the_hessian_direction_is_sharper_than_a_random_one(network):
    options = QUICK | {"length": 0.02, "points": 3, "directions": 1}
    ends = {
        d: flatness.landscape(network, TEST_DATA, direction=d, **options).clean_losses for d in ("hessian", "random")
    }
    curvature = {direction: np.diff(losses, 2)[0] for direction, losses in ends.items()}
    assert curvature["hessian"] > 10 * abs(curvature["random"])


def test_filter_scaling_ignores_the_scale_of_one_filter_and_layer_scaling_does_not():
    model, rescaled = small_cnn(), small_cnn()
    model[1].eps = rescaled[1].eps = 1e-12
    for tensor, factor in ((rescaled[0].weight, 8), (rescaled[1].running_mean, 8), (rescaled[1].running_var, 64)):
        tensor.data[0] *= factor
    options = ANY_MODEL | {"points": 3, "directions": 1}
    for scaling, is_same in (("filter", True), ("layer", False)):
        first, second = (
            flatness.landscape(m, labelled_by(model), scaling=scaling, **options) for m in (model, rescaled)
        )
        assert np.allclose(first.losses, second.losses, rtol=1e-4) == is_same


def test_a_surface_holds_the_line_through_its_centre():
    model = small_cnn()
    line, plane = (
        flatness.landscape(model, labelled_by(model), points=3, directions=1, surface=s, **ANY_MODEL)
        for s in (False, True)
    )
    assert [row[1] for row in plane.surface.losses] == plane.losses == line.losses
    assert len({*np.ravel(plane.surface.clean_losses)}) == 9


def test_a_landscape_needs_a_centre(network):
    with refused("invalid_request", "odd"):
        flatness.landscape(network, TEST_DATA, points=4)


def test_sweeps_rise_and_pass_through_the_main_figures(network):
    sweeps = {"epsilons": "0.15,0,0.1", "average_radii": "0.25,0.5", "worst_radii": "0.001,0.003"}
    result = flatness.measure(
        network, TEST_DATA, measures="average_flatness,worst_flatness,clean_flatness", **QUICK, **sweeps
    )
    zero, usual, wide = result.robustness_curve
    assert (zero.robust_loss, usual.robust_loss) == (result.clean_loss, Estimate(**dict(result.robust_loss)))
    assert wide.robust_loss.value > usual.robust_loss.value
    assert 0 < result.average_sweep[0].value < result.average_sweep[1].value == result.average_flatness.value
    assert 0 < result.worst_sweep[0].value < result.worst_sweep[1].value == result.worst_flatness.value
    assert result.clean_flatness == result.clean_flatness.model_copy(update=_at_zero(network))
    share, split = result.robust_error.value, result.robust_loss_split
    assert share * split.wrong.value + (1 - share) * split.correct.value == pytest.approx(result.robust_loss.value)


def _at_zero(network):
    clean = flatness.measure(network, TEST_DATA, **QUICK | {"epsilon": 0})
    return {"average": clean.average_flatness, "worst": clean.worst_flatness}


def test_the_paper_preset_agrees_with_a_plain_loop_of_the_protocol():
    model = small_cnn()
    images, labels = labelled_by(model, 32)
    result = flatness.measure(model, (images, labels), preset="paper", **ANY_MODEL)
    protocol = Protocol(model, images, labels, 0.03)
    assert result.robust_loss.value == pytest.approx(float(protocol.attack()[0].mean()), rel=0.002)
    assert result.worst_flatness.perturbed_loss == pytest.approx(protocol.worst(0.003), rel=0.002)
    draws, average = [protocol.average(0.5) for _ in range(20)], result.average_flatness
    assert abs(average.perturbed_loss - np.mean(draws)) < 4 * average.monte_carlo_error
    assert (average.draws, round(result.cost.gradient_passes_per_example, -1)) == (10, 600)
