"""Models that are random by design. test_closed_forms.py has their exact figures."""

import random

import numpy as np
import pytest
import torch
from torch import nn

import flatness
from benchmarks.defences import Noisy, Shifted
from flatness.engine.building.exporting import export
from tests.engine.models import in_form
from tests.material import figures, labelled_by, refused, small_cnn

OPTIONS = {"allow_chance": True, "normalize": "none", "epsilon": 0.02, "measures": "robust_loss"}


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, images):
        return self.function(images)


def blindly(images):
    with torch.no_grad():
        return images + 0.01 * torch.randn_like(images)


def defended(defence):
    return nn.Sequential(defence if isinstance(defence, nn.Module) else Applying(defence), small_cnn())


@pytest.fixture(scope="module")
def data():
    return labelled_by(small_cnn(), 8)


@pytest.fixture(scope="module")
def plain(data):
    return flatness.measure(small_cnn(), data, randomised=True, **OPTIONS)


DEFENCES = (
    Shifted(1),
    Applying(lambda images: nn.functional.dropout(images, training=True)),
    Applying(lambda images: images.flip(3) if random.random() < 0.3 else images),
    Applying(lambda images: images * np.random.uniform(0.5, 1)),
)


@pytest.mark.parametrize("defence", DEFENCES)
def test_a_random_model_is_refused_unless_that_is_meant(defence, data):
    with refused("random_output", "`randomised`"):
        flatness.measure(defended(defence), data, **OPTIONS)


def test_a_seed_fixes_the_draws_of_every_global_generator_and_leaves_them_as_they_were(data):
    model = defended(nn.Sequential(*DEFENCES))
    first = flatness.measure(model, data, randomised=True, **OPTIONS)
    torch.rand(1), random.random(), np.random.rand()
    before = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()
    again, other = (flatness.measure(model, data, randomised=True, seed=n, **OPTIONS) for n in (0, 1))
    assert (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()) == before
    assert figures(first) == figures(again)
    assert first.robust_loss.value != other.robust_loss.value


@pytest.mark.parametrize("form", ["traced", "exported", "without gradients", "rounding", "float64"])
def test_faint_noise_leaves_the_figures_of_the_plain_model(form, data, plain, tmp_path):
    special = {
        "without gradients": blindly,
        "float64": lambda images: images + 0.01 * torch.randn(images.shape, dtype=torch.float64),
        "rounding": lambda images: (255 * images + torch.rand_like(images)).floor() / 255,
    }
    model = defended(special[form]) if form in special else in_form(defended(Noisy(0.01)), form, tmp_path)
    found = flatness.measure(model, data, randomised=True, **OPTIONS)
    rises = [each.robust_loss.value - each.clean_loss.value for each in (plain, found)]
    assert rises[1] == pytest.approx(rises[0], rel=0.05)
    assert not plain.evidence.adjustments
    assert any("32 fresh draws" in note for note in found.evidence.adjustments)


def test_luck_is_no_break_and_no_sharpness(data):
    """Its scores are noise, and owe next to nothing to the images. The best of many tries would always be wrong."""
    model = nn.Sequential(small_cnn(), Applying(lambda logits: logits / 1e3 + 3 * torch.randn_like(logits)))
    data = labelled_by(small_cnn(), 16)
    result = flatness.measure(
        model, data, randomised=True, epsilons="0.01,0.03", **OPTIONS | {"measures": "average_flatness,worst_flatness"}
    )
    for figure in (result, *result.robustness_curve):
        assert figure.robust_error.value == pytest.approx(2 / 3, abs=0.06)
        assert figure.robust_loss.value == pytest.approx(result.clean_loss.value, abs=1e-3)
    assert all(each.clean_prediction == each.adversarial_prediction for each in result.pictures)
    assert (result.average_flatness.value, result.worst_flatness.value) == pytest.approx((0, 0), abs=1e-3)
    options = {name: OPTIONS[name] for name in ("allow_chance", "normalize", "epsilon")}
    line = flatness.landscape(model, data, randomised=True, points=3, directions=1, **options)
    assert [*line.losses, *line.clean_losses] == pytest.approx([result.clean_loss.value] * 6, abs=1e-3)


def test_a_random_model_is_ranked_beside_a_plain_one_and_checked_against_it(data):
    models = {"plain": small_cnn(), "noisy": defended(Noisy(0.5))}
    ranking = flatness.compare(models, data, own={"noisy": {"randomised": True}}, **OPTIONS)
    plain, noisy = (next(each.result for each in ranking.models if each.name == name) for name in models)
    assert abs(ranking.differences[0].clean_error.value) == pytest.approx(noisy.clean_error.value)
    assert plain.clean_error.value == 0 < noisy.clean_error.value < 1
    check = flatness.check(
        models["noisy"], data, baseline=models["plain"], randomised=True, **OPTIONS | {"epsilon": 1e-3}
    )
    assert next(each for each in check.findings if each.figure == "clean_error").value == pytest.approx(
        check.candidate.clean_error.value
    )
    assert 0 < check.candidate.clean_error.value < 1


class Ensemble(nn.Module):
    """One member answers for the whole batch."""

    def __init__(self, *members):
        super().__init__()
        self.members = nn.ModuleList(members)

    def forward(self, images):
        return self.members[int(torch.randint(len(self.members), ()))](images)


def test_a_draw_that_a_batch_shares_brings_no_luck_and_every_member_is_perturbed():
    torch.manual_seed(0)
    right, wrong = (nn.Sequential(nn.Flatten(), nn.BatchNorm1d(4), nn.Linear(4, 2)).eval() for _ in range(2))
    right[2].bias.data, wrong[2].bias.data = torch.tensor([5.0, 0]), torch.tensor([0, 5.0])
    data = torch.rand(48, 1, 2, 2), torch.zeros(48, dtype=torch.long)
    result = flatness.measure(Ensemble(right, wrong), data, randomised=True, **OPTIONS)
    # Each example errs on half of the draws. With 32 draws for all of them, that would be off by 0.09.
    assert len({*result.per_example.robust_error}) > 5
    assert result.robust_error.value == pytest.approx(0.5, abs=0.035)
    assert result.evidence.perturbed_layers == [f"members.{n}.2.{name}" for n in (0, 1) for name in ("weight", "bias")]


def test_the_luck_that_a_batch_shares_does_not_set_two_like_models_apart():
    """Its examples differ far more than its draws do, but a paired difference holds nothing but the draws."""

    class Biased(nn.Module):
        def __init__(self, skipped):
            super().__init__()
            self.skipped, self.head = skipped, nn.Linear(1, 2)
            self.head.weight.data, self.head.bias.data = torch.tensor([[0], [20.0]]), torch.tensor([0, -10.0])

        def forward(self, images):
            return self.head(images.flatten(1) + 0.01 * torch.randn(self.skipped + 1)[-1])

    data, options = (torch.linspace(0, 1, 24).view(-1, 1, 1, 1), torch.zeros(24).long()), OPTIONS | {"epsilon": 0}
    first, second = (flatness.measure(Biased(n), data, randomised=True, **options).per_example for n in (0, 2))
    differences = np.subtract(first.clean_loss, second.clean_loss)[np.array(first.clean_loss) > 1]
    assert 0.2 < (differences > 0).mean() < 0.8


def test_an_export_for_a_server_stays_random_or_is_refused(data, tmp_path):
    export(defended(Shifted(1)), (3, 12, 12), tmp_path / "model")
    with refused("random_output"):
        flatness.measure(tmp_path / "model", data, **OPTIONS)
    with refused("unexportable_model"):
        export(
            defended(lambda images: images.flip(3) if random.random() < 0.3 else images),
            (3, 12, 12),
            tmp_path / "model",
        )
