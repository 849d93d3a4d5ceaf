"""Each scaling and loss is unchanged by what it is meant to ignore, and the default is not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import flatness
from tests.material import labelled_by, refused

OPTIONS = {"allow_chance": True, "normalize": "none", "epsilon": 0.02}
NAMES = ("robust_loss", "average_flatness", "worst_flatness")


def perceptron(pixels, classes=4):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(pixels, 12), nn.ReLU(), nn.Linear(12, classes)).requires_grad_(False)
    model[3].weight *= 10
    return model


def values(model, data, **options):
    result = flatness.measure(model, data, **OPTIONS | options)
    return [getattr(result, name).value for name in NAMES]


def test_rescaling_single_channels_changes_flatness_by_layer_and_by_filter_but_not_by_element():
    model = perceptron(48)
    data, rescaled = labelled_by(model, 32, (3, 4, 4)), copy.deepcopy(model)
    factors = torch.tensor([30, 1, 0.1] * 4)
    rescaled[1].weight *= factors[:, None]
    rescaled[1].bias *= factors
    rescaled[3].weight /= factors
    assert values(rescaled, data, scaling="element") == pytest.approx(values(model, data, scaling="element"), rel=1e-3)
    for scaling in ("layer", "filter"):
        (loss, *before), (same_loss, *after) = (values(each, data, scaling=scaling) for each in (model, rescaled))
        assert same_loss == pytest.approx(loss, rel=0.01)
        assert all(then > 3 * first for first, then in zip(before, after, strict=True))


def test_each_scaling_has_its_usual_radii_and_bounds_each_weight_by_its_own_size():
    model = perceptron(48)
    result = flatness.measure(model, labelled_by(model, 8, (3, 4, 4)), scaling="element", keep_points=True, **OPTIONS)
    assert (result.average_flatness.radius, result.worst_flatness.radius) == (0.2, 0.002)
    shares = torch.cat([(own / model.get_parameter(name)).abs().flatten() for name, own in result.worst_shift.items()])
    assert shares.max() == pytest.approx(0.002, rel=1e-4)


def test_scaling_the_last_layer_changes_every_figure_but_those_of_normalised_logits():
    model = perceptron(48)
    data, louder = labelled_by(model, 32, (3, 4, 4)), copy.deepcopy(model)
    for parameter in louder[3].parameters():
        parameter *= 8
    options = {"loss": "normalised_logits"}
    assert values(louder, data, **options) == pytest.approx(values(model, data, **options), rel=1e-3)
    assert values(louder, data)[1] > 3 * values(model, data)[1]


def test_the_robust_loss_of_normalised_logits_is_the_highest_on_a_grid():
    model = nn.Sequential(nn.Flatten(), nn.Linear(2, 4)).requires_grad_(False)
    model[1].weight.copy_(torch.tensor([[3, 0], [-3, 1], [0, 3], [1, -3]]))
    model[1].bias.zero_()
    images, labels = labelled_by(model, 16, (1, 1, 2))
    steps = torch.linspace(-0.05, 0.05, 41)
    logits = model((images.flatten(1)[:, None] + torch.cartesian_prod(steps, steps)).clamp(0, 1).flatten(0, 1))
    losses = cross_entropy(
        logits / logits.std(1, correction=0, keepdim=True), labels.repeat_interleave(41**2), reduction="none"
    )
    options = OPTIONS | {"epsilon": 0.05, "loss": "normalised_logits", "measures": "robust_loss", "preset": "thorough"}
    found = flatness.measure(model, (images, labels), **options).per_example
    assert found.robust_loss == pytest.approx(losses.view(16, -1)[found.index].amax(1).tolist(), rel=0.01)
    assert found.clean_loss == pytest.approx(losses.view(16, -1)[found.index, 41**2 // 2].tolist(), rel=1e-4)


def test_two_classes_have_no_normalised_loss():
    model = perceptron(48, 2)
    with refused("invalid_request", "3 classes or more"):
        flatness.measure(model, labelled_by(model, 8, (3, 4, 4)), loss="normalised_logits", **OPTIONS)
