"""Flatness at ε > 0, from both sides. For a linear model of two classes, the worst δ has a closed form."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy, normalize, softplus

import flatness
from flatness.engine.measures.spectrum import hutchinson, lanczos, top_eigenvector

EPSILONS = {"linf": 0.2, "l1": 2}
OPTIONS = {"allow_chance": True, "normalize": "none"}
CASES = [("fast", "layer", "linf"), ("fast", "filter", "linf"), ("fast", "element", "linf"), ("fast", "layer", "l1")]


@pytest.fixture(scope="module")
def linear():
    """Its weights are small beside ν, so the worst δ under ν is far from that under the weights themselves."""
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(48, 2)), torch.rand(128, 3, 4, 4)
    return model.requires_grad_(False), images, model(images).argmax(1)


def worst_moves(slopes, pixels, norm):
    """Under L1, the steepest pixels go to the box's wall in turn, until ε is spent."""
    room = torch.where(slopes > 0, 1 - pixels, pixels)
    if norm == "linf":
        return room.clamp_max(EPSILONS[norm])
    order = slopes.abs().argsort(-1, descending=True)
    ranked = room.gather(-1, order)
    left = (EPSILONS[norm] - ranked.cumsum(-1) + ranked).clamp_min(0)
    return torch.zeros_like(room).scatter(-1, order, ranked.minimum(left))


def robust_margins(weight, bias, images, labels, norm="linf"):
    """For weights with any leading dimensions."""
    signs, pixels = (1 - 2 * labels).float(), images.flatten(1)
    slopes = signs[:, None] * (weight[..., 1, :] - weight[..., 0, :])[..., None, :]
    worst = pixels + slopes.sign() * worst_moves(slopes.detach(), pixels, norm)
    return (slopes * worst).sum(-1) + signs * (bias[..., 1] - bias[..., 0])[..., None]


def robust_losses(*arguments):
    return softplus(robust_margins(*arguments))


def on_the_surface(directions, weights, radius, scaling):
    parts = {"layer": 1, "filter": len(weights) if weights.ndim > 1 else 1, "element": weights.numel()}[scaling]
    lengths = radius * weights.view(parts, -1).norm(dim=1, keepdim=True)
    return weights + (normalize(directions.view(len(directions), parts, -1), dim=2) * lengths).view_as(directions)


def drawn_around(weights, scaling):
    normals = torch.randn(3000, *weights.shape)
    return weights + weights.abs() * normals if scaling == "element" else on_the_surface(normals, weights, 1, scaling)


def test_under_l1_each_example_reaches_the_exact_maximum_within_the_box(linear):
    model, images, labels = linear
    images = (1.5 * images - 0.25).clamp(0, 1)  # a third of the pixels are at a wall
    clean, exact = cross_entropy(model(images), labels), robust_margins(*model.parameters(), images, labels, "l1")
    result = flatness.measure(model, (images, labels), norm="l1", epsilon=2, measures="robust_loss", **OPTIONS)
    gaps = (softplus(exact[result.per_example.index]) - torch.tensor(result.per_example.robust_loss)) / (
        softplus(exact).mean() - clean
    )
    assert -1e-5 < gaps.min() <= gaps.max() < 0.002


@pytest.mark.parametrize(("preset", "scaling", "norm"), [*CASES, ("thorough", "layer", "linf")])
def test_the_average_case_is_the_mean_over_plain_draws(linear, preset, scaling, norm):
    model, *data = linear
    torch.manual_seed(1)
    drawn = [drawn_around(each, scaling) for each in model.parameters()]
    expected = float(robust_losses(*drawn, *data, norm).mean() - robust_losses(*model.parameters(), *data, norm).mean())
    options = {
        "measures": "average_flatness",
        "average_radius": 1,
        "sweeps": 24,
        "norm": norm,
        "epsilon": EPSILONS[norm],
    }
    found = flatness.measure(model, data, preset=preset, scaling=scaling, **options, **OPTIONS).average_flatness
    assert abs(found.value - expected) < 3 * found.monte_carlo_error < 0.12 * expected


@pytest.mark.parametrize(("preset", "scaling", "norm"), [*CASES, ("thorough", "layer", "linf")])
def test_the_worst_case_is_the_best_of_many_exact_ascents(linear, preset, scaling, norm):
    model, *data = linear
    torch.manual_seed(1)
    directions = [torch.randn(64, *each.shape) for each in model.parameters()]
    for _ in range(40):  # the loss is convex in the weights, so each jump to the ball's edge raises it
        pairs = zip(directions, model.parameters(), strict=True)
        moved = [on_the_surface(direction, each, 0.3, scaling).requires_grad_() for direction, each in pairs]
        losses = robust_losses(*moved, *data, norm).mean(1)
        directions = torch.autograd.grad(losses.sum(), moved)
    expected = float(losses.detach().max() - robust_losses(*model.parameters(), *data, norm).mean())
    options = {"measures": "worst_flatness", "worst_radius": 0.3, "preset": preset, "scaling": scaling}
    options |= {"norm": norm, "epsilon": EPSILONS[norm]}
    assert 0.97 * expected < flatness.measure(model, data, **options, **OPTIONS).worst_flatness.value < 1.001 * expected


class Noisy(nn.Module):
    def forward(self, images):
        return images + 0.5 * torch.randn_like(images)


def test_a_random_models_loss_and_error_are_the_means_over_its_noise_and_hold_no_luck(linear):
    model, images, _ = linear
    model = copy.deepcopy(model)
    model[1].weight *= 8
    labels, (weight, bias) = model(images).argmax(1), model.parameters()
    normals = torch.special.ndtri((torch.arange(400) + 0.5) / 400)[:, None]

    def means(weight, bias):
        margins = robust_margins(weight, bias, images, labels) + 0.5 * (weight[1] - weight[0]).norm() * normals
        return float(softplus(margins).mean()), float((margins > 0).float().mean())

    options = {"randomised": True, "epsilon": EPSILONS["linf"], "measures": "worst_flatness", "worst_radius": 0.05}
    result = flatness.measure(nn.Sequential(Noisy(), model), (images, labels), keep_points=True, **options, **OPTIONS)
    loss, error = means(weight, bias)
    assert result.robust_loss.value == pytest.approx(loss, rel=0.015)
    assert result.robust_error.value == pytest.approx(error, abs=0.015)
    rise = means(weight + result.worst_shift["1.1.weight"], bias + result.worst_shift["1.1.bias"])[0] - loss
    assert result.worst_flatness.value == pytest.approx(rise, rel=0.05)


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
