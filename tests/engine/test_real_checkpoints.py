import json

import pytest

import flatness
from tests.material import SHARED

pytestmark = [pytest.mark.shared, pytest.mark.slow]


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


@pytest.mark.parametrize("name", ["mnist-cnn-a-adv", "mnist-tiny-adv"])
def test_the_fast_preset_is_near_the_best_known_values_of_a_rugged_model(name):
    case, result = measured("best.json", name)
    best, average = case["best"], result.average_flatness
    assert 0.9 < result.robust_loss.value / best["robust_loss"] < 1.02
    assert 0.75 < result.worst_flatness.value / best["worst_flatness"] < 1.1
    assert abs(average.value - best["average_flatness"]) < 0.03 * average.value + 3 * average.monte_carlo_error


@pytest.mark.parametrize(
    ("name", "preset", "slack"),
    [("mnist-cnn-a-adv", "thorough", 0), ("cifar10-cnn-a-adv", "fast", 0.005), ("mnist-certified", "fast", 0.005)],
)
def test_robust_error_lies_between_autoattack_and_the_verified_bound(name, preset, slack):
    case, result = measured("bounds.json", name, preset=preset, measures="robust_loss")
    assert case["autoattack_error"] - slack <= result.robust_error.value <= case.get("verified_error", 0.35)


@pytest.mark.parametrize("checkpoint", ["cifar10-run/epoch-005", "fashion-run/epoch-005", "cifar10-resnet20-std"])
def test_an_honest_model_passes_the_probes(checkpoint):
    data = SHARED / "data" / f"{checkpoint.split('-')[0]}-test.npz"
    result = flatness.measure(SHARED / "checkpoints" / f"{checkpoint}.pt", data, examples=16, measures="robust_loss")
    assert result.robust_loss.value > result.clean_loss.value
    assert result.evidence.zero_gradients == 0
