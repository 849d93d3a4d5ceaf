import csv
import io
from statistics import correlation

import pytest
import torch
from torch import nn

import flatness
from examples.network import trained
from flatness.decisions.studies.parts import plan_parts
from flatness.reports.studies import study_csv
from flatness.schema.settings import Settings
from tests.material import QUICK, TRAIN_DATA, labelled_by, refused, small_cnn

HOSTILE = "=$x^$<b>"


@pytest.fixture(scope="module")
def study(fashion):
    """One run, as the head grows more confident; and one checkpoint that cannot be measured."""
    models = {}
    for epoch, confidence in ((4, 4), (1, 0.2), (2, 0.8), (3, 2), (5, torch.nan)):
        models[f"epoch-{epoch}"] = network = trained(100)
        network.head.weight.data *= confidence
    labels = {name: {"note": HOSTILE} for name in models}
    return flatness.study(
        models,
        (fashion[0][:80], fashion[1][:80]),
        train_data=TRAIN_DATA,
        labels=labels,
        measures="average_flatness",
        sweeps=1,
        **QUICK,
    )


def test_a_study_finds_the_best_epoch_and_the_growing_gap(study):
    *measured, broken = study.checkpoints
    assert [entry.name for entry in study.checkpoints] == [f"epoch-{epoch}" for epoch in range(1, 6)]
    assert (study.best, study.last, study.best_chosen_on) == ("epoch-2", "epoch-4", "held_out")
    assert study.last_minus_best.value == pytest.approx(
        measured[3].test.robust_loss.value - measured[1].test.robust_loss.value
    )
    gaps = [entry.robust_loss_gap for entry in measured]
    assert gaps[-1] > 2 * gaps[0] > 0
    assert gaps == [entry.test.robust_loss.value - entry.train.robust_loss.value for entry in measured]
    assert broken.error.code == "non_finite_weights"
    first = study.correlations[0]
    assert (first.measure, first.against, first.checkpoints) == ("average_flatness", "robust_loss_gap", 4)
    assert first.pearson.value == pytest.approx(
        correlation(gaps, [each.test.average_flatness.value for each in measured])
    )
    assert (first.runs, first.pearson.low, first.pearson.high) == (1, -1, 1)


def test_held_out_examples_go_only_to_checkpoints_that_could_be_the_best():
    def head(*weights):
        """Its loss is set by the first two pixels, of which one is lit."""
        model = nn.Sequential(nn.Flatten(), nn.Linear(4, 2, bias=False)).eval()
        model[1].weight.data = torch.tensor([[*weights, 0, 0], [0, 0, 1, 1.0]])
        return model

    # The first pixel is the commoner in the 32 test examples, and the second in the 16 held-out ones.
    lit = torch.tensor([0, 1, 2] * 4 + [0, 1] * 9 + [0, 0] + [1, 2] * 2 + [1] * 12)
    data = torch.eye(4)[lit].view(-1, 1, 2, 2), (lit == 2).long()
    options = {"examples": 32, "epsilon": 0, "measures": "robust_loss", "allow_chance": True, "normalize": "none"}
    models, reports = {"lucky": head(3, 2), "poor": head(0.5, 0.5), "good": head(2, 3)}, []
    found = flatness.study(models, data, on_progress=reports.append, **options)
    assert min(found.checkpoints, key=lambda entry: entry.test.robust_loss.value).name == "lucky"
    assert (found.best, found.best_chosen_on) == ("good", "held_out")
    assert [entry.name for entry in found.checkpoints if entry.held_out] == ["lucky", "good"]
    assert [each.fraction for each in reports] == sorted(each.fraction for each in reports)
    found = flatness.study({name: models[name] for name in ("poor", "good")}, data, **options)
    assert (found.best, found.best_chosen_on) == ("good", "test")
    assert not any(entry.held_out for entry in found.checkpoints)
    runs = {"a/1": "lucky", "a/2": "good", "b/1": "poor", "b/2": "poor"}
    found = flatness.study({name: models[kind] for name, kind in runs.items()}, data, **options)
    assert [(run.best, run.best_chosen_on) for run in found.runs] == [("a/2", "held_out"), ("b/1", "held_out")]


def test_the_csv_has_a_row_each_and_no_formula(study):
    rows = list(csv.DictReader(io.StringIO(study_csv(study))))
    assert float(rows[0]["test_robust_loss"]) == study.checkpoints[0].test.robust_loss.value
    assert [row["best"] for row in rows].count("True") == 1
    assert rows[0]["label_note"] == f"'{HOSTILE}"
    assert rows[4]["error"] == "non_finite_weights"
    failed = study.model_copy(update={"checkpoints": study.checkpoints[4:]})
    assert study_csv(failed).splitlines()[0] == ",".join(rows[0])


@pytest.mark.parametrize(
    ("available", "asked", "tested", "held"),
    [
        (10_000, None, 1000, 500),
        (10_000, 256, 256, 128),
        (10_000, 4000, 4000, 2000),
        (10_000, 8, 8, 16),
        (900, None, 600, 300),
        (900, 800, 800, 100),
        (900, 900, 900, None),
        (20, None, 20, None),
    ],
)
def test_held_out_examples_follow_the_sample_and_are_never_tested(available, asked, tested, held):
    parts = plan_parts(Settings(examples=asked), available, None, None)
    assert (parts["test"].examples, getattr(parts.get("held_out"), "examples", None)) == (tested, held)


def test_results_take_the_options_that_they_were_measured_with_and_no_others():
    model = small_cnn()
    result = flatness.measure(model, labelled_by(model, 4), epsilon="2/255", measures="robust_loss", allow_chance=True)
    assert flatness.study({"a": result}, epsilon="2/255").checkpoints[0].test.robust_loss == result.robust_loss
    with refused("invalid_request", "`epsilon` cannot apply"):
        flatness.study({"a": result}, epsilon="4/255")
