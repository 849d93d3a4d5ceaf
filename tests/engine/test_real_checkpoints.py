import json

import pytest

import flatness
from tests.material import SHARED

pytestmark = pytest.mark.shared


def measured(file, name, **options):
    case = json.loads((SHARED / file).read_text())[name]
    files = (SHARED / case["checkpoint"], SHARED / case["data"])
    return case, flatness.measure(*files, examples=case["examples"], epsilon=case["epsilon"], **options)


@pytest.mark.parametrize("name", ["cifar10-cnn-a-adv", "mnist-cnn-a-adv", "cifar10-resnet8"])
def test_the_fast_preset_is_as_tight_as_the_protocol(name):
    case, result = measured("cases.json", name)
    protocol, average = case["protocol"], result.average_flatness
    assert result.clean_loss.value == pytest.approx(protocol["clean_loss"], abs=1e-4)
    assert result.robust_loss.value >= 0.998 * protocol["robust_loss"]
    assert result.robust_error.value >= protocol["robust_error"] - 0.002
    assert result.worst_flatness.perturbed_loss >= 0.998 * protocol["worst_loss"]
    assert average.perturbed_loss >= protocol["precise_average_loss"] - 3 * average.monte_carlo_error
    assert average.monte_carlo_error <= 1.25 * protocol["average_loss_standard_error"]


def test_the_thorough_preset_lies_between_autoattack_and_the_verified_bound():
    case, result = measured("bounds.json", "mnist-cnn-a-adv", preset="thorough", measures="robust_loss")
    assert case["autoattack_error"] <= result.robust_error.value <= case["verified_error"]


@pytest.mark.parametrize("checkpoint", ["cifar10-run/epoch-005", "fashion-run/epoch-005", "cifar10-resnet20-std"])
def test_an_honest_model_passes_the_probes(checkpoint):
    data = SHARED / "data" / f"{checkpoint.split('-')[0]}-test.npz"
    result = flatness.measure(SHARED / "checkpoints" / f"{checkpoint}.pt", data, examples=16, measures="robust_loss")
    assert result.robust_loss.value > result.clean_loss.value
    assert result.evidence.zero_gradients == 0
