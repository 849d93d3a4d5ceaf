"""Every point that is scored lies in its ball."""

import pytest
import torch
from torch import nn

import flatness
from flatness.engine.runner.executors import Want
from flatness.engine.runner.passes import Passes
from flatness.engine.search.threats import threat_of
from flatness.schema.choices import NORMS
from tests.material import labelled_by, small_cnn


@pytest.mark.parametrize(
    ("preset", "norm", "epsilon"),
    [("fast", "linf", 0.05), ("paper", "l2", 0.4), ("fast", "l2", 0.4), ("fast", "l1", 3), ("paper", "l1", 3)],
)
def test_every_delta_and_every_nu_is_inside_its_ball(monkeypatch, preset, norm, epsilon):
    model, shown, shifts = small_cnn(), [], []
    images, labels = labelled_by(model, 4)
    run = Passes._run

    def watched_run(self, want, dtype, points, *goal):
        if want is Want.LOGITS or preset == "paper":  # else gradients may be taken under noise, where nothing is scored
            shown.append(points.flatten(1).clone())
        if want is Want.LOGITS:
            layers = zip(*map(self._runner.layers.split, (self.weights, self._runner.weights)), strict=True)
            shifts.append(torch.stack([(moved - own).norm() / own.norm() for moved, own in layers]))
        return run(self, want, dtype, points, *goal)

    monkeypatch.setattr(Passes, "_run", watched_run)
    options = {"preset": preset, "norm": norm, "epsilon": epsilon, "normalize": "none", "allow_chance": True}
    flatness.measure(model, (images, labels), average_radius=0.5, worst_radius=0.01, **options)
    points, lengths = torch.cat(shown), torch.stack(shifts)
    distances = (points[:, None] - images.flatten(1)).norm(float(norm[1:]), dim=2).amin(1)
    assert 0 <= points.min() <= points.max() <= 1
    assert distances.max() == pytest.approx(epsilon, rel=1e-5)
    is_draw = lengths[:, 0] > 0.1
    assert lengths[is_draw] == pytest.approx(0.5, rel=1e-4)
    assert lengths[~is_draw].max() == pytest.approx(0.01, rel=1e-4)


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("seed", range(10))
def test_projection_lands_inside_and_leaves_what_is_inside(norm, seed):
    torch.manual_seed(seed)
    threat, images = (
        threat_of(norm, float(torch.rand(())) * (seed > 0)),
        (torch.rand(5, 2, 4, 3) * 1.4 - 0.2).clamp(0, 1),
    )
    points = images + torch.randn_like(images) * 10.0 ** (seed % 5 - 2)
    threat.projection(images)(points)
    assert threat.length(points - images).max() <= threat.epsilon + 1e-6
    assert 0 <= points.min() <= points.max() <= 1
    again = points.clone()
    threat.projection(images)(again)
    assert torch.allclose(again, points, atol=1e-6)


@pytest.mark.parametrize(("norm", "epsilon"), [("l1", 1.2), ("l2", 1)])
def test_a_model_that_ignores_faint_pixels_is_broken_by_a_bright_one(norm, epsilon):
    """As training against L∞ leaves one. Its gradient points only at a decoy, which can never change the class."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)).requires_grad_(False)
    model[1].weight.copy_(torch.eye(64))
    model[1].bias.fill_(-0.3)[:8] = 1
    model[3].weight.zero_()[1] = torch.tensor([0.2] * 8 + [8] * 56)
    model[3].bias.copy_(torch.tensor([6, 0]))
    data = torch.rand(16, 1, 8, 8, generator=torch.Generator().manual_seed(0)) / 20, torch.zeros(16, dtype=torch.long)
    options = {"measures": "robust_loss", "normalize": "none", "allow_chance": True}
    result = flatness.measure(model, data, norm=norm, epsilon=epsilon, **options)
    assert (result.clean_error.value, result.robust_error.value) == (0, 1)
