from collections import Counter

import numpy as np
import pytest
import torch

import flatness
from flatness.decisions import fingerprint
from flatness.decisions.gate.comparison import compare
from flatness.decisions.gate.local import LocalBaselines
from flatness.decisions.gate.looks import plan_looks
from flatness.decisions.gate.steps import Gate, Step
from flatness.library import checking
from flatness.schema.checks import Policy, Tolerances
from flatness.schema.results import PerExample
from flatness.schema.settings import Settings
from tests.material import QUICK, TEST_DATA, labelled_by, refused, small_cnn

STRICT = Policy.parse({"tolerances": dict.fromkeys(Tolerances.model_fields, 0)})


@pytest.fixture(scope="module")
def template(late):
    return flatness.measure(late, TEST_DATA, **QUICK)


def simulated(template, settings, generator, difficulty, classes, worse_by):
    """A model that finds the same examples hard as the others do, with luck of its own on each example and draw."""
    count = settings.examples
    groups, labels = np.arange(count) // 8, np.arange(count) % classes
    margins = difficulty[:count] + np.broadcast_to(worse_by, classes)[labels] + 0.7 * generator.normal(size=count)
    losses = np.logaddexp(0, margins)
    values = {
        "clean_error": margins > 1.5,
        "robust_error": margins > 0,
        "robust_loss": losses,
        "average_flatness": generator.lognormal(0, 0.5, groups[-1] + 1)[groups] * generator.exponential(size=count),
        "worst_flatness": losses * generator.exponential(0.1, count),
    }
    lists = {name: each.tolist() for name, each in (values | {"label": labels, "draw_group": groups}).items()}
    columns = PerExample.model_construct(index=range(count), **lists)
    means = {name: getattr(template, name).model_copy(update={"value": each.mean()}) for name, each in values.items()}
    return template.model_copy(update={"per_example": columns, "settings": settings, **means})


def verdicts(template, policy, trials, worse_by=0.0, classes=10, runs=1, spread=0.0):
    """`spread` is how much the runs of the recipe differ, the candidate included."""
    generator, found, gate = np.random.default_rng(0), Counter(), Gate(policy, 10_000, ["run"] * runs)
    for _ in range(trials):
        difficulty, luck = generator.normal(-1, 2, 4000), generator.normal(0, spread, 1 + runs)
        outcome = gate.first(Settings(epsilon=0.1).resolved(1000))
        while isinstance(outcome, Step):
            sides = [
                simulated(template, settings, generator, difficulty, classes, luck[side] + (0 if side else worse_by))
                for side, settings in gate.orders(outcome)
            ]
            outcome = gate.after(outcome, sides)
        found[outcome.verdict] += 1 / trials
        found["early"] += outcome.ended_early / trials
    return found


@pytest.mark.parametrize(("classes", "trials"), [(10, 300), (100, 100)])
@pytest.mark.slow
def test_equally_good_models_raise_at_most_one_false_alarm_in_twenty_even_with_no_tolerance(template, classes, trials):
    assert 0 < verdicts(template, STRICT, trials, classes=classes)["regressed"] <= 0.05


def test_one_class_of_many_that_collapses_regresses(template):
    assert verdicts(template, Policy(), 20, worse_by=np.eye(20)[3] * 3.5, classes=20)["regressed"] > 0.95


def test_the_spread_of_several_runs_lets_another_run_pass_and_not_a_worse_recipe(template):
    assert verdicts(template, Policy(), 40, spread=0.3)["regressed"] > 0.1
    assert verdicts(template, Policy(), 40, spread=0.3, runs=4)["regressed"] <= 0.05
    assert verdicts(template, Policy(), 20, spread=0.3, runs=4, worse_by=2.5)["regressed"] > 0.9


def test_with_the_default_policy_equally_good_models_mostly_pass_and_a_worse_one_is_caught(template):
    equal = verdicts(template, Policy(), 100)
    assert equal["regressed"] == 0
    assert equal["passed"] > 0.5
    assert verdicts(template, Policy(), 100, worse_by=0.4)["regressed"] > 0.95


def test_a_gross_regression_nearly_always_ends_early(template):
    assert verdicts(template, Policy(), 40, worse_by=1)["early"] > 0.9


@pytest.mark.parametrize(
    ("options", "policy", "examples"),
    [
        ({"epsilons": "0.2", "worst_radii": "0.01"}, {}, 250),
        ({"measures": "robust_loss"}, {}, 125),
        ({"measures": "robust_loss", "examples": 512}, {}, 64),
        ({"examples": 511}, {}, None),
        ({}, {"looks": 1}, None),
        ({}, {"limits": {"worst_flatness": 1}}, None),
    ],
)
def test_an_early_look_is_taken_where_it_is_cheap_and_has_a_test_and_it_shares_the_error_rate(
    options, policy, examples
):
    settings = Settings.parse({"examples": 2000, "epsilon": 0.1} | options).resolved(10_000)
    looks = plan_looks(settings, 10_000, Policy.parse({"limits": {"robust_error": 0.5}} | policy), has_baseline=False)
    cheap = [Settings(epsilon=0.1, measures="robust_loss").resolved(examples)] if examples else []
    assert [look.settings for look in looks[: len(cheap) + 1]] == [*cheap, settings]
    assert sum(look.error_rate for look in looks) == pytest.approx(0.05)


def test_the_early_look_cannot_pass_a_check():
    model = small_cnn()
    options = {"measures": "robust_loss", "allow_chance": True, "normalize": "none", "epsilon": 0}
    found = flatness.check(model, labelled_by(model, 512), policy={"limits": {"robust_loss": 100}}, **options)
    assert (found.verdict, found.ended_early, found.looks, found.examples) == ("passed", False, 1, 512)


def test_looks_take_more_examples_and_then_more_draws_and_share_the_error_rate():
    looks = plan_looks(Settings(epsilon=0.1).resolved(300), 1000, Policy(looks=4), has_baseline=True)
    assert [(look.settings.examples, look.settings.sweeps) for look in looks] == [
        (300, None),
        (600, None),
        (1000, None),
        (1000, 4),
    ]
    assert sum(look.error_rate for look in looks) == pytest.approx(0.05)


def test_the_overfitted_checkpoint_regresses_and_each_file_is_measured_once(monkeypatch, early, late):
    options, measure, measured = {"examples": 96, "epsilon": 0.1}, checking.measure_split, []
    monkeypatch.setattr(
        checking, "measure_split", lambda model, **rest: measured.append(model) or measure(model, **rest)
    )
    LocalBaselines().set("main", [(early, early.name)])
    first, second = (flatness.check(late, TEST_DATA, baseline=baseline, **options) for baseline in (early, "main"))
    assert (first.verdict, first.looks) == ("regressed", 1)
    assert first.findings == second.findings
    assert measured == [late, early, late]  # the last with its logits at the baseline's scale
    rises = [each.candidate_loss - each.baseline_loss for each in first.worsened]
    assert rises == sorted(rises, reverse=True)


def test_a_look_whose_sides_searched_in_two_precisions_is_taken_again_in_float32(monkeypatch):
    measure, asked, candidate = checking.measure_split, [], small_cnn()

    def on_a_processor_that_favours_one_model(model, settings, **rest):
        asked.append(settings.precision)
        found = measure(model, settings=settings, **rest)
        found.provenance.search_precision = (
            "bfloat16" if (model, settings.precision) == (candidate, "auto") else "float32"
        )
        return found

    monkeypatch.setattr(checking, "measure_split", on_a_processor_that_favours_one_model)
    options = {"examples": 4, "measures": "robust_loss", "allow_chance": True, "normalize": "none"}
    policy = {"looks": 2, "limits": {"robust_error": 0.5}, "confidence": 0.9999}  # too few examples can tell
    found = flatness.check(candidate, labelled_by(candidate), baseline=small_cnn(), policy=policy, **options)
    assert asked == ["auto"] * 2 + ["float32"] * 4
    assert (found.looks, found.candidate.provenance.search_precision) == (2, "float32")


def test_a_baseline_that_another_engine_measured_is_measured_again(monkeypatch, tmp_path, late):
    for revision in ("one", "another"):
        monkeypatch.setattr(fingerprint, "engine_revision", lambda revision=revision: revision)
        flatness.check(late, TEST_DATA, baseline=late, measures="robust_loss", **QUICK)
    assert len([*tmp_path.glob("cache/measurements/*")]) == 2


@pytest.mark.parametrize(
    "export",
    [lambda model: model, lambda model: torch.jit.trace(model, torch.rand(2, 1, 28, 28)), torch.nn.Module.half],
)
def test_a_model_passes_against_its_own_export(network, late, export):
    assert flatness.check(export(network), TEST_DATA, baseline=late, examples=128, epsilon=0.02).verdict == "passed"


@pytest.mark.parametrize(
    ("limit", "verdict", "looks"), [(0.9, "passed", 1), (0.05, "regressed", 1), (0.37, "undecided", 3)]
)
def test_a_limit_needs_no_baseline(late, limit, verdict, looks):
    found = flatness.check(
        late, TEST_DATA, policy={"limits": {"robust_error": limit}}, measures="robust_loss", **QUICK | {"examples": 32}
    )
    assert (found.verdict, found.looks, found.examples) == (verdict, looks, 32 * 2 ** (looks - 1))


def test_what_cannot_be_checked_is_an_error_and_never_a_pass(template, late):
    with refused("nothing_to_check", "flatness baselines set"):
        flatness.check(late, TEST_DATA)
    with refused("unknown_baseline", "flatness baselines set main"):
        flatness.check(late, TEST_DATA, baseline="main")
    with refused("invalid_request", "worst_flatness"):
        flatness.check(late, TEST_DATA, measures="robust_loss", policy={"limits": {"worst_flatness": 1}})
    with refused("invalid_request", "did you mean 0.02"):
        flatness.check(late, TEST_DATA, baseline=late, policy={"tolerances": {"robust_error": 2}})
    look = plan_looks(template.settings, 16, Policy(), has_baseline=True)[0]
    for other, words in (({"seed": 1}, "seed"), ({"held_out": True}, "the sample")):
        with refused("incomparable_results", words):
            compare(template, [flatness.measure(late, TEST_DATA, **QUICK, **other)], Policy(), look)
    for field, words in (("engine", "revision"), ("device", "kind of device"), ("search_precision", "precision")):
        is_on_gpu = field == "device" and template.provenance.device != "cpu"
        made = template.provenance.model_copy(update={field: "cpu" if is_on_gpu else "cuda:0"})
        with refused("incomparable_results", words):
            compare(template, [template.model_copy(update={"provenance": made})], Policy(), look)
