import inspect
import typing

import pytest

import flatness
from flatness.schema.datasets import Decoding, dataset_name
from flatness.schema.models import Building
from flatness.schema.settings import LandscapeSettings, Settings
from tests.material import TEST_DATA, refused


@pytest.mark.parametrize("typed", ["8/255", " 8 / 255 ", "8.0/255", 8 / 255, str(8 / 255)])
def test_epsilon_is_a_number_or_a_fraction(typed):
    assert Settings.parse({"epsilon": typed}).epsilon == 8 / 255


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"epsilon": 8}, "did you mean 8/255"),
        ({"epsilons": "2,4"}, "did you mean 2/255"),
        ({"epsilon": "1/0"}, "not a number"),
        ({"epsilon": "0,03"}, "not a number"),
        ({"epsilon": "nan"}, "epsilon"),
        ({"epsilon": True}, "fraction"),
        ({"epsilon": -0.1}, "-0.1 is not 0 or more"),
        ({"epsilom": 0.1}, "Did you mean 'epsilon'"),
        ({"measures": ["avg_flatness"]}, "Did you mean 'average_flatness'"),
        ({"measures": "ab," * 300_000}, "at most 16"),
        ({"preset": "fats"}, "Did you mean 'fast'"),
        ({"normalize": "imagnet"}, "Did you mean 'imagenet'"),
        ({"normalize": {"mean": [125, 123, 114], "std": [63]}}, "divide them by 255"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_mistake_is_refused_with_what_was_meant(fields, words):
    with refused("invalid_request", words):
        Settings.parse(fields)


def test_requests_that_mean_the_same_are_equal():
    typed = Settings.parse({"measures": "Worst-Flatness, average_flatness", "norm": "Linf", "split": "Test"})
    assert typed == Settings()


def test_a_dataset_has_one_name_however_it_is_typed():
    assert {dataset_name(typed) for typed in ("CIFAR-10", "cifar10", "Cifar_10")} == {"cifar10"}
    assert dataset_name("FashionMNIST") == "fashion-mnist"
    assert dataset_name("v1.1") != dataset_name("v11")


def test_too_many_examples_are_refused_only_when_asked_for():
    assert (Settings().resolved(300).examples, Settings().resolved(5000).examples) == (300, 1000)
    assert LandscapeSettings().resolved(5000).examples == 128
    with refused("too_many_examples", "1000", "300"):
        Settings(examples=1000).resolved(300)


def test_a_mistyped_dataset_or_option_gets_the_nearest_name(late):
    with refused("unknown_dataset", "cifar10"):
        flatness.measure(late, "cifra10")
    with refused("invalid_request", "examples"):
        flatness.measure(late, TEST_DATA, example=3)


@pytest.mark.parametrize("doer", [flatness, flatness.Client])
@pytest.mark.parametrize("name", ["measure", "check", "study", "landscape", "compare"])
def test_a_function_shows_its_options_to_an_editor_and_to_help(doer, name):
    function, settings = getattr(doer, name), LandscapeSettings if name == "landscape" else Settings
    (keywords,) = typing.get_args(typing.get_type_hints(function)["options"])
    assert keywords.__optional_keys__ == {*settings.model_fields, *Decoding.model_fields | Building.model_fields}
    assert inspect.signature(function).parameters["norm"].default == "linf"
    assert name in dir(doer)
