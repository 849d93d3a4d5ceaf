"""The adversarial images and the worst ν give the reported figures when the plain model scores them."""

import copy

import pytest
import torch
from torch.nn.functional import cross_entropy

import flatness
from tests.material import QUICK, figures, labelled_by, small_cnn


def losses_of(model, points, labels, shift=None):
    model = copy.deepcopy(model).requires_grad_(False)
    for name, own in (shift or {}).items():
        model.get_parameter(name).add_(own)
    return cross_entropy(model(points), torch.tensor(labels), reduction="none")


def test_the_points_and_the_worst_shift_give_the_reported_losses(network, fashion):
    result = flatness.measure(network, fashion, keep_points=True, **QUICK)
    examples = result.per_example
    assert losses_of(network, result.points, examples.label).tolist() == pytest.approx(examples.robust_loss, abs=1e-4)
    perturbed = losses_of(network, result.worst_points, examples.label, result.worst_shift).mean()
    assert perturbed == pytest.approx(result.worst_flatness.perturbed_loss, abs=1e-4)
    for points in (result.points, result.worst_points):
        assert (points - torch.from_numpy(fashion[0][examples.index]) / 255).abs().max() == pytest.approx(0.1, abs=1e-6)
    assert [*result.worst_shift] == result.evidence.perturbed_layers
    shares = [
        float(own.norm() / network.get_parameter(name).detach().norm()) for name, own in result.worst_shift.items()
    ]
    assert shares == pytest.approx([0.003] * len(shares), rel=1e-3)


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"epsilons": "0.01,0.1", "worst_radii": 0.1}])
def test_keeping_them_changes_no_figure(options):
    model = small_cnn()
    data, options = labelled_by(model, 4), options | {"allow_chance": True, "measures": "worst_flatness"}
    plain, kept = (flatness.measure(model, data, keep_points=keeps, **options) for keeps in (False, True))
    assert figures(plain) == figures(kept)
    assert (plain.points, plain.worst_points, plain.worst_shift) == (None, None, None)
    labels = kept.per_example.label
    assert losses_of(model, kept.points, labels).mean() == pytest.approx(kept.robust_loss.value, abs=1e-5)
    perturbed = losses_of(model, kept.worst_points, labels, kept.worst_shift).mean()
    assert perturbed == pytest.approx(kept.worst_flatness.perturbed_loss, abs=1e-5)
