"""However a model is lowered, laid out and batched, it computes what the upload computes."""

import copy
import random
from dataclasses import replace

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

import flatness
from flatness.engine.graph import cuda
from flatness.engine.jobs import experiment
from flatness.engine.model.classifier import Classifier
from flatness.engine.runner.engines import Compiled, Want
from flatness.engine.runner.goal import Goal
from flatness.engine.runner.plan import Plan
from flatness.engine.runner.runner import Passes, Runner
from flatness.engine.search.ball import WeightBall
from flatness.schema.settings import Options
from tests.engine.models import FAMILIES, built, head
from tests.material import figures, labelled_by, refused, small_cnn, with_statistics

ANY_MODEL = {"allow_chance": True, "normalize": "none", "epsilon": 0.03, "precision": "float32"}


def assert_same_as_autograd(model, exported, shape=(3, 12, 12), device="cpu", lanes=0):
    images, labels = torch.rand(4, *shape), torch.arange(4)
    with torch.no_grad():
        classifier = Classifier(copy.deepcopy(exported), images.to(device), 5, Options())
        runner = Runner(classifier, images.to(device), Plan(4, replay=device != "cpu"))
        weights = runner.weights + WeightBall.around(runner.weights, runner.layers, 0.5).draw(0)
        passes = runner.at(weights.repeat(lanes, 1), 4 // lanes) if lanes else runner.at(weights)
        found = passes.gradients(images.to(device), Goal.of(labels.to(device), 5), Want.BOTH_GRADIENTS)
    assert isinstance(runner.engine(torch.float32, 4 // max(lanes, 1), lanes), Compiled)
    shifted = dict(zip(runner.layers.names, runner.layers.split(weights.cpu().requires_grad_()), strict=True))
    logits = torch.func.functional_call(model, shifted, images.requires_grad_())
    for_images, *for_layers = torch.autograd.grad(
        cross_entropy(logits, labels, reduction="sum"), [images, *shifted.values()]
    )
    for_weights = torch.cat([layer.flatten() for layer in for_layers])
    found = [found[0], found[1], found[2].sum(0) if lanes else found[2]]
    for ours, theirs in zip(found, (logits, for_images, for_weights), strict=True):
        assert (ours.cpu() - theirs).norm() < 2e-3 * theirs.norm()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["live", "scripted", "traced", "stacked"])
def test_folded_and_unfolded_models_are_equal_under_the_same_nu(family, form):
    model = built(family)
    export = {
        "scripted": torch.jit.script,
        "traced": lambda m: torch.jit.trace(m, torch.rand(2, 3, 12, 12), check_trace=False),
    }
    assert_same_as_autograd(model, export.get(form, lambda m: m)(model), lanes=2 * (form == "stacked"))


@pytest.mark.parametrize("seed", range(40))
def test_any_convolution_has_the_right_gradients(seed):
    luck = random.Random(seed)
    torch.manual_seed(seed)

    def convolution(inputs, outputs):
        kernel = luck.choice([1, 2, 3, 4, 5, 7, (3, 1)])
        stride, padding, dilation = luck.choice([1, 1, 2, 3, 4, (1, 2)]), luck.randrange(4), luck.choice([1, 1, 1, 2])
        return nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, bias=luck.random() < 0.5)

    shape = (luck.choice([1, 2, 3]), luck.randrange(60, 70), luck.randrange(60, 70))
    model = nn.Sequential(convolution(shape[0], 8), nn.Tanh(), convolution(8, 8), nn.Tanh(), head(8)).eval()
    assert_same_as_autograd(model, model, shape)


class HandWrittenNorms(nn.Module):
    """Its names mislead."""

    def __init__(self):
        super().__init__()
        self.batch_norm, self.layer, self.head = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), head(4)
        for name in ("a", "b", "c", "d", "e", "layer_scale"):
            setattr(self, name, nn.Parameter(torch.rand(4) + 0.5))
        self.register_buffer("variance", torch.rand(4) + 0.5)

    def forward(self, x):
        x = self.layer(self.batch_norm(x))
        centred = x - x.mean(1, keepdim=True)
        x = (
            self.a[:, None, None] * (centred / (centred.pow(2).mean(1, keepdim=True) + 1e-6).sqrt())
            + self.b[:, None, None]
        )
        x = x.tanh()
        x = (x * (x.pow(2).mean(1, keepdim=True) + 1e-6).rsqrt() * (1 + self.c.view(4, 1, 1))).tanh()
        scale = self.d * (self.variance + 1e-5).rsqrt()
        x = x * scale.view(4, 1, 1) + (self.e - self.variance * scale).view(4, 1, 1)
        return self.head(x.tanh() * self.layer_scale.view(4, 1, 1))


def test_normalisation_is_found_by_what_it_does():
    model = with_statistics(HandWrittenNorms())
    evidence = flatness.measure(model, labelled_by(model, 4), measures="robust_loss", **ANY_MODEL).evidence
    assert {*evidence.fixed_layers} == {"a", "b", "c", "d", "e", "layer.weight", "layer.bias"}
    assert "layer_scale" in evidence.perturbed_layers


@pytest.mark.parametrize("form", ["live", "scripted", "exported"])
def test_a_shared_weight_is_perturbed_once(tmp_path, form):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).eval()
    model[4].weight = model[2].weight
    data = labelled_by(model, 8)
    torch.jit.script(model).save(tmp_path / "scripted")
    if form == "exported":
        torch.export.save(torch.export.export(model, (data[0],)), tmp_path / "model.pt2")
    result = flatness.measure(
        {"live": model, "scripted": tmp_path / "scripted"}.get(form, tmp_path / "model.pt2"), data, **ANY_MODEL
    )
    assert len(result.evidence.perturbed_layers) == 5
    assert result.worst_flatness.value == pytest.approx(
        flatness.measure(model, data, **ANY_MODEL).worst_flatness.value, rel=1e-3
    )


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 255 if x.max() > 2 else x)


class WritesThroughViews(nn.Sequential):
    def forward(self, x):
        copied = torch.zeros_like(x)
        for channel in range(3):
            copied[:, channel] = x[:, channel]
        return super().forward(copied)


class LeavesTorch(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + torch.from_numpy(x.detach().numpy()[:, :, 0, 0].copy())


def assert_close(ours, theirs):
    for name in ("robust_loss", "average_flatness", "worst_flatness"):
        assert getattr(ours.per_example, name) == pytest.approx(getattr(theirs.per_example, name), abs=2e-3)


@pytest.mark.parametrize("kind", [Branching, WritesThroughViews])
def test_what_cannot_be_lowered_runs_as_it_is_with_the_same_results(kind):
    model, options = small_cnn(), ANY_MODEL | {"measures": "average_flatness,worst_flatness,hessian"}
    lowered, as_is = (flatness.measure(each, labelled_by(model), **options) for each in (model, kind(*model)))
    assert (lowered.provenance.lowered, as_is.provenance.lowered) == (True, False)
    assert_close(as_is, lowered)
    assert as_is.hessian.largest == pytest.approx(lowered.hessian.largest, rel=1e-3)


def test_the_runner_notices_what_a_recording_cannot_see():
    model = LeavesTorch(*small_cnn())
    images, labels = labelled_by(model)
    result = flatness.measure(model, (images, labels), measures="robust_loss", **ANY_MODEL)
    assert not result.provenance.lowered
    assert result.clean_loss.value == pytest.approx(cross_entropy(model(images), labels).item(), rel=1e-5)


def replayed_on_the_cpu(work):
    """What a CUDA graph does: the same work on the same input tensors, into the same output tensors."""
    outputs = [output.clone() for output in work()]
    return lambda: torch._foreach_copy_(outputs, list(work())), outputs


@pytest.mark.parametrize("plan", [Plan(2), Plan(32, stacked_weights=10**6, replay=True)], ids=["small", "as on a GPU"])
def test_the_plan_does_not_change_which_nu_an_example_gets(monkeypatch, plan):
    model = small_cnn()
    data = labelled_by(model, 70)
    usual = flatness.measure(model, data, **ANY_MODEL)
    monkeypatch.setattr(experiment, "plan_for", lambda *_: plan)
    monkeypatch.setattr(cuda, "capture", replayed_on_the_cpu)
    assert_close(flatness.measure(model, data, **ANY_MODEL), usual)
    assert set(flatness.measure(model, data, average_radius=0, **ANY_MODEL).per_example.average_flatness) == {0}


@pytest.mark.parametrize("fits", [4, 0])
def test_the_batch_backs_off_when_memory_runs_out(monkeypatch, fits):
    model, run = small_cnn(), Passes._run
    data = labelled_by(model)
    monkeypatch.setattr(experiment, "plan_for", lambda *_: Plan(4))
    expected = flatness.measure(model, data, **ANY_MODEL)

    def short_of_memory(self, want, *rest):
        if self.size > fits and want > Want.LOGITS:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, want, *rest)

    monkeypatch.setattr(experiment, "plan_for", lambda *_: replace(Plan(4), batch=16))
    monkeypatch.setattr(Passes, "_run", short_of_memory)
    if fits:
        assert figures(flatness.measure(model, data, **ANY_MODEL)) == figures(expected)
    else:
        with refused("out_of_memory"):
            flatness.measure(model, data, **ANY_MODEL)


def test_a_bfloat16_search_is_scored_in_float32(network, fashion):
    exact, short = (
        flatness.measure(network, fashion, examples=32, epsilon=0.1, precision=p) for p in ("float32", "bfloat16")
    )
    assert short.provenance.search_precision == "bfloat16"
    assert short.per_example.clean_loss == exact.per_example.clean_loss
    assert short.robust_loss.value == pytest.approx(exact.robust_loss.value, rel=0.02)
