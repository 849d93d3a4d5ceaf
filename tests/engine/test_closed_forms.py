"""Flatness at ε > 0, from both sides. For a linear model of two classes, the worst δ has a closed form."""

import pytest
import torch
from torch import nn
from torch.nn.functional import normalize, softplus

import flatness
from flatness.engine.measures.spectrum import hutchinson, lanczos, top_eigenvector

EPSILON = 0.2
OPTIONS = {"allow_chance": True, "normalize": "none", "epsilon": EPSILON}


@pytest.fixture(scope="module")
def linear():
    """Its weights are small beside ν, so the worst δ under ν is far from that under the weights themselves."""
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(128, 3, 4, 4)
    return model.requires_grad_(False), images, model(images).argmax(1)


def robust_losses(weight, bias, images, labels):
    """For weights with any leading dimensions."""
    signs, pixels = (1 - 2 * labels).float(), images.flatten(1)
    slopes = signs[:, None] * (weight[..., 1, :] - weight[..., 0, :])[..., None, :]
    worst = (pixels + EPSILON * slopes.sign()).clamp(0, 1)
    return softplus((slopes * worst).sum(-1) + signs * (bias[..., 1] - bias[..., 0])[..., None])


def on_the_surface(directions, weights, radius, scaling):
    parts = len(weights) if scaling == "filter" and weights.ndim > 1 else 1
    lengths = radius * weights.view(parts, -1).norm(dim=1, keepdim=True)
    return weights + (normalize(directions.view(len(directions), parts, -1), dim=2) * lengths).view_as(directions)


@pytest.mark.parametrize(("preset", "scaling"), [("fast", "layer"), ("fast", "filter"), ("thorough", "layer")])
def test_the_average_case_is_the_mean_over_plain_draws(linear, preset, scaling):
    model, *data = linear
    torch.manual_seed(1)
    drawn = [on_the_surface(torch.randn(8000, *each.shape), each, 1, scaling) for each in model.parameters()]
    expected = float(robust_losses(*drawn, *data).mean() - robust_losses(*model.parameters(), *data).mean())
    options = {"measures": "average_flatness", "average_radius": 1, "sweeps": 24}
    found = flatness.measure(model, data, preset=preset, scaling=scaling, **options, **OPTIONS).average_flatness
    assert abs(found.value - expected) < 3 * found.monte_carlo_error < 0.12 * expected


@pytest.mark.parametrize(("preset", "scaling"), [("fast", "layer"), ("fast", "filter"), ("thorough", "layer")])
def test_the_worst_case_is_the_best_of_many_exact_ascents(linear, preset, scaling):
    model, *data = linear
    torch.manual_seed(1)
    directions = [torch.randn(256, *each.shape) for each in model.parameters()]
    for _ in range(40):  # the loss is convex in the weights, so each jump to the ball's edge raises it
        pairs = zip(directions, model.parameters(), strict=True)
        moved = [on_the_surface(direction, each, 0.3, scaling).requires_grad_() for direction, each in pairs]
        losses = robust_losses(*moved, *data).mean(1)
        directions = torch.autograd.grad(losses.sum(), moved)
    expected = float(losses.detach().max() - robust_losses(*model.parameters(), *data).mean())
    options = {"measures": "worst_flatness", "worst_radius": 0.3, "preset": preset, "scaling": scaling}
    assert 0.97 * expected < flatness.measure(model, data, **options, **OPTIONS).worst_flatness.value < 1.001 * expected


def test_lanczos_and_hutchinson_take_a_plain_matrix():
    torch.manual_seed(0)
    eigenvalues, basis = (
        torch.linspace(-1, 3, 40, dtype=torch.float64),
        torch.linalg.qr(torch.randn(40, 40).double())[0],
    )
    matrix, start = basis * eigenvalues @ basis.T, torch.randn(40).double()
    ritz = next(each for each in lanczos(matrix.mv, start) if each.largest_residual + each.smallest_residual < 1e-3)
    assert (ritz.smallest, ritz.largest) == pytest.approx((-1, 3), abs=1e-4)
    assert abs(top_eigenvector(lanczos(matrix.mv, start), 1e-4) @ basis[:, -1]) == pytest.approx(1, abs=1e-3)
    traces = hutchinson([(matrix / 2).mv] * 2, lambda *_: torch.randn(40).double().sign())
    trace = next(each for each in traces if each.products == 200)
    assert abs(trace.value - 40) < 4 * trace.standard_error < 2.5
