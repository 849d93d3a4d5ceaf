"""Each executor computes the same thing, on any device, and says when it gives one up."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pack_padded_sequence

import flatness
from flatness.engine import devices
from flatness.engine.graph import cuda
from flatness.engine.graph.recording import Interceptor
from flatness.engine.jobs import experiment
from flatness.engine.model.loading import load
from flatness.engine.model.mending import Mending
from flatness.engine.runner.compiler import Compiler, Shape, UnwantedFallback, require_close
from flatness.engine.runner.executors import Compiled, Rerecorded, Want
from flatness.engine.runner.goal import Goal
from flatness.engine.runner.passes import Passes
from flatness.engine.runner.plan import Plan
from tests.engine.models import FAMILIES, built, in_form
from tests.engine.runners import LOSS, ON_A_GPU, AsStrictAsCuda, captured, classifier_of, runner_of
from tests.inputs.awkward import AS_CLEAN, BRANCHING, NEARLY_CLEAN, Around, written
from tests.material import figures, labelled_by, refused, small_cnn

ANY_MODEL = {"allow_chance": True, "normalize": "none", "epsilon": 0.03, "precision": "float32"}
AWKWARD = {name: write for name, write in (AS_CLEAN | NEARLY_CLEAN).items() if name not in BRANCHING}
AS_ON_A_GPU = Plan(32, 32, gains=ON_A_GPU, stacked_weights=10**6)


@pytest.fixture(scope="module", params=[*AWKWARD, *FAMILIES, *(f"traced {name}" for name in FAMILIES)])
def example(request, tmp_path_factory, fashion):
    """A model, four images and the number of classes."""
    name = request.param
    if name in AWKWARD:
        return written(AWKWARD[name], tmp_path_factory.mktemp("model")), torch.from_numpy(fashion[0][:4]) / 255, 10
    form, _, family = name.rpartition(" ")
    return in_form(built(family), form, None), torch.rand(4, 3, 12, 12), 5


def test_each_executor_gives_the_same_logits_and_gradients(example):
    model, images, classes = example
    with torch.no_grad():
        classifier = classifier_of(model, images, classes)
        weights, goal = 1.01 * classifier.weights, Goal.of(torch.arange(4), classes)
        expected = Rerecorded(classifier, LOSS, torch.float32).bind(weights, Want.BOTH_GRADIENTS)(images, *goal)
        assert expected[1].flatten(1).any(1).all()
        for gains in ((), ("onednn", "interpreter")):
            found = runner_of(classifier, images, gains).at(weights).gradients(images, goal, Want.BOTH_GRADIENTS)
            require_close(found, expected, (1e-5, 2e-3, 2e-3))


def test_a_model_runs_on_another_device_with_nothing_left_behind_and_no_wait_for_the_host(monkeypatch, example):
    model, images, classes = example
    images, goal = images.to("meta"), Goal.of(torch.arange(4, device="meta"), classes)
    monkeypatch.setattr(cuda, "capture", captured)
    with torch.no_grad():
        classifier = classifier_of(model, images, classes)
        with AsStrictAsCuda() as watch:
            classifier(images)
        forward = unchecked(classifier, images).forward(Shape(torch.float32, 4))
        compiled = Compiled(forward, LOSS, (classifier.weights, images, goal), Want.BOTH_GRADIENTS, ON_A_GPU)
        results = compiled.bind(classifier.weights, Want.BOTH_GRADIENTS)(images, *goal)
    assert [(each.is_meta, each.shape) for each in results] == [
        (True, shape) for shape in ((4, classes), images.shape, classifier.weights.shape)
    ]
    assert torch.ops.aten._convolution.default not in watch.operators  # it would bring its own leave to use TF32


def unchecked(classifier, images):
    """A compiler that has not yet compared anything, as there are no values to compare."""
    with pytest.MonkeyPatch.context() as patch:
        for comparison in ("executor", "_fault_of_recording"):
            patch.setattr(Compiler, comparison, lambda *_: None)
        return Compiler(classifier, LOSS, images, AS_ON_A_GPU)


def test_the_lengths_of_packed_sequences_stay_on_the_cpu():
    with Mending(torch.device("meta")):
        packed = pack_padded_sequence(torch.ones(3, 2, 1), torch.full((2,), 3))
    assert (packed.data.is_meta, packed.batch_sizes.tolist()) == (True, [2, 2, 2])


class OnesOnTheDevice(Interceptor):
    """`meta` has no values to copy to the CPU."""

    def __torch_dispatch__(self, op, types, args, kwargs):
        is_fetched = kwargs.get("device") == torch.device("cpu") and args[0].is_meta
        return torch.ones(args[0].shape) if is_fetched else op(*args, **kwargs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_write_from_the_device_reaches_a_tensor_on_the_cpu(dtype):
    target, ones = torch.zeros(2, dtype=dtype), torch.ones(1, device="meta")
    with OnesOnTheDevice(), Mending(ones.device):
        target[:1] = ones
        target += ones
    assert target.tolist() == [2, 1]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("held", [lambda script: script, nn.Sequential], ids=["alone", "nested"])
def test_a_live_script_goes_to_another_device_and_its_own_code_stays(held):
    images = torch.rand(2, 3, 12, 12)
    script = torch.jit.trace(Around(lambda net, x: net(x + torch.ones(12)), small_cnn()), images, check_trace=False)
    code = script.code
    assert load(held(script), torch.device("meta")).module(images.to("meta")).is_meta
    assert script.code == code


@pytest.mark.parametrize("wait", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x.nonzero()])
def test_a_wait_for_the_host_fails_a_capture(monkeypatch, wait):
    monkeypatch.setattr(cuda, "capture", captured)
    with pytest.raises(RuntimeError, match="waits for the host"):
        cuda.Replayed(lambda x: [wait(x)])(torch.ones(3))


def assert_close(ours, theirs):
    for name in ("robust_loss", "average_flatness", "worst_flatness"):
        assert getattr(ours.per_example, name) == pytest.approx(getattr(theirs.per_example, name), abs=2e-3)


def rounding():
    return Around(lambda net, x: net((x * 255).round() / 255), small_cnn())


@pytest.mark.parametrize("plan", [Plan(2, 2), AS_ON_A_GPU], ids=["small", "as on a GPU"])
def test_the_plan_does_not_change_which_nu_an_example_gets(monkeypatch, plan):
    model, captures = small_cnn(), []
    data = labelled_by(model, 70)
    usual = flatness.measure(model, data, **ANY_MODEL)
    monkeypatch.setattr(experiment, "plan_for", lambda *_: plan)
    monkeypatch.setattr(cuda, "capture", lambda work: captures.append(work) or captured(work))
    found = flatness.measure(model, data, **ANY_MODEL)
    assert_close(found, usual)
    assert (found.provenance.gains, found.provenance.fallbacks) == (sorted(plan.gains), [])
    assert bool(captures) == ("cuda_graphs" in plan.gains)
    assert set(flatness.measure(model, data, average_radius=0, **ANY_MODEL).per_example.average_flatness) == {0}


@pytest.mark.usefixtures("fallbacks_allowed")
def test_any_one_shape_may_fall_back_and_is_then_named(monkeypatch):
    model, compiled, shapes = rounding(), Compiler._compiled, []
    data = labelled_by(model, 40)
    monkeypatch.setattr(experiment, "plan_for", lambda *_: AS_ON_A_GPU)
    monkeypatch.setattr(cuda, "capture", captured)

    def measured(fails):
        def unless_failing(self, shape, gains):
            shapes.append(shape)
            if fails(shape, gains):
                raise RuntimeError("on purpose")
            return compiled(self, shape, gains)

        monkeypatch.setattr(Compiler, "_compiled", unless_failing)
        return flatness.measure(model, data, **ANY_MODEL)

    usual = measured(lambda *_: False)
    assert (usual.provenance.lowered, {bool(shape.lanes) for shape in shapes}) == (True, {False, True})
    for broken in {*shapes}:
        found = measured(lambda shape, gains, broken=broken: shape == broken)
        assert_close(found, usual)
        assert found.provenance.lowered == bool(broken.lanes)
        assert [note.startswith(str(broken)) and "on purpose" in note for note in found.provenance.fallbacks] == [True]
    found = measured(lambda shape, gains: "cuda_graphs" in gains)
    assert_close(found, usual)
    assert all("without cuda_graphs (on purpose)" in note for note in found.provenance.fallbacks)
    assert found.provenance.fallbacks


@pytest.mark.usefixtures("fallbacks_allowed")
def test_a_fault_of_one_gain_costs_no_other(monkeypatch):
    monkeypatch.setattr("flatness.engine.runner.executors.interpreted", lambda graph: 1 / 0)
    images = torch.rand(4, 3, 12, 12)
    with torch.no_grad():
        (note,) = runner_of(classifier_of(small_cnn(), images, 3), images).compiler.fallbacks
    assert "ran without interpreter (" in note


def test_in_tests_a_fallback_raises(monkeypatch):
    monkeypatch.setattr(experiment, "plan_for", lambda *_: AS_ON_A_GPU)
    monkeypatch.setattr(cuda, "capture", lambda work: 1 / 0)
    with pytest.raises(UnwantedFallback, match="without cuda_graphs"):
        flatness.measure(small_cnn(), labelled_by(small_cnn()), **ANY_MODEL)


def written_in_parts(x):
    out = torch.ones(x.shape)
    for channel in range(3):
        out[:, channel] *= x[:, channel]
    whole = out.clone()
    whole[:, :, :6].add_(1)
    whole[:, :, :6] = whole[:, :, :6] - 1
    return whole


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return torch.from_numpy(x.detach().numpy().copy())

    @staticmethod
    def backward(context, gradient):
        return gradient


def written_as_out(x):
    torch.mul(x.detach(), 2, out=(out := torch.empty(x.shape)))
    return out / 2


def with_other_data(x):
    doubled = 2 * x
    doubled.data = doubled.data / 2
    return doubled


# Each is the identity, and has the identity's gradient as its author meant it. Can it be recorded once for all inputs?
DETOURS = {
    "branches": (lambda x: x / 255 if x.max() > 2 else x, False),
    "branches without gradients": (torch.no_grad()(lambda x: x / 255 if x.max() > 2 else x + 0), False),
    "writes through views": (written_in_parts, True),
    "adds and takes away": (lambda x: (x + x.square()) - x.square(), True),
    "straight through a threshold": (lambda x: x - x.detach() + (x > -1).float() * x.detach(), True),
    "compares in place": (lambda x: x * (1 - x.detach().clone().ge_(2)), True),
    "writes to out=": (written_as_out, True),
    "assigns to data": (with_other_data, True),
    "its own gradient": (ThroughNumpy.apply, False),
    "straight through NumPy": (lambda x: x + (torch.from_numpy(x.detach().numpy().copy()) - x).detach(), False),
}


@pytest.fixture(scope="module")
def plain():
    return flatness.measure(small_cnn(), labelled_by(small_cnn()), **ANY_MODEL)


def after(detour):
    model = Around(lambda net, x: net(detour(x)), small_cnn())
    return flatness.measure(model, labelled_by(small_cnn()), **ANY_MODEL)


@pytest.mark.usefixtures("fallbacks_allowed")
@pytest.mark.parametrize("kind", DETOURS)
def test_a_detour_changes_no_figure(plain, kind):
    detour, is_static = DETOURS[kind]
    found = after(detour)
    assert (found.provenance.lowered, not found.provenance.fallbacks) == (is_static, is_static)
    assert_close(found, plain)


def written_through_a_real_view(x):
    number = torch.complex(x / 2, x)
    number.real.mul_(2)
    return number.real


def written_through_numpy(x):
    lowered = x - 1
    lowered.detach().numpy()[:] += 1
    return lowered


@pytest.mark.usefixtures("fallbacks_allowed")
def test_a_model_that_defeats_the_recorder_is_left_to_autograd_in_every_pass(plain):
    found = after(written_through_a_real_view)
    assert_close(found, plain)
    assert not found.provenance.lowered
    assert ["plain autograd" in note and "another type" in note for note in found.provenance.fallbacks] == [True]


class Threshold(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return (x > 0.5).float()

    @staticmethod
    def backward(context, gradient):
        return gradient


@pytest.mark.usefixtures("fallbacks_allowed")
@pytest.mark.parametrize(
    ("detour", "cause"),
    [
        (written_through_numpy, "is off by"),
        (Threshold.apply, "no gradient"),
        (lambda x: (x > 0.5).float() - x.clamp(-1, 1).detach() + x.clamp(-1, 1), "no gradient"),
    ],
)
def test_autograd_stands_in_for_a_recording_that_is_wrong_or_has_no_gradient(detour, cause):
    model = Around(lambda net, x: net(detour(x)), small_cnn())
    images, labels = labelled_by(model, 4)
    with torch.no_grad():
        runner = runner_of(classifier_of(model, images, 3), images)
        found = runner.at(runner.weights).gradients(images, Goal.of(labels, 3))
    logits = model(images.requires_grad_())
    expected = torch.autograd.grad(cross_entropy(logits, labels, reduction="sum"), images)
    require_close(found, [logits, *expected], (1e-5, 2e-3))
    assert ["plain autograd" in note and cause in note for note in runner.compiler.fallbacks] == [True]


@pytest.mark.usefixtures("fallbacks_allowed")
@pytest.mark.parametrize("detour", [DETOURS["branches"][0], written_through_numpy], ids=["recorded", "autograd"])
def test_nu_reaches_a_weight_whose_data_the_model_replaces(plain, detour):
    def max_norm(net, x):
        net[-1].weight.data = net[-1].weight.data.renorm(2, 0, 100)
        return net(detour(x))

    assert_close(flatness.measure(Around(max_norm, small_cnn()), labelled_by(small_cnn()), **ANY_MODEL), plain)


@pytest.mark.usefixtures("fallbacks_allowed")
def test_a_model_that_falls_back_has_the_same_hessian():
    torch.manual_seed(0)
    model = nn.Sequential(nn.AvgPool2d(6), nn.Flatten(), nn.Linear(12, 3))
    branching = Around(lambda net, x: net(DETOURS["branches"][0](x)), model)
    plain, *found = (
        flatness.measure(each, labelled_by(model, 4), measures="hessian", **ANY_MODEL).hessian.largest
        for each in (model, branching, Around(lambda net, x: net(written_through_numpy(x)), model))
    )
    assert found == pytest.approx([plain, plain], rel=1e-3)


@pytest.mark.usefixtures("fallbacks_allowed")
def test_the_runner_notices_what_a_recording_cannot_see():
    model = Around(lambda net, x: net(x) + torch.from_numpy(x.detach().numpy()[:, :, 0, 0].copy()), small_cnn())
    images, labels = labelled_by(model)
    result = flatness.measure(model, (images, labels), measures="robust_loss", **ANY_MODEL)
    assert not result.provenance.lowered
    assert result.clean_loss.value == pytest.approx(cross_entropy(model(images), labels).item(), rel=1e-5)


@pytest.mark.parametrize("fits", [4, 1, 0])
def test_the_batch_backs_off_to_one_example_when_memory_runs_out(monkeypatch, fits):
    model, run = small_cnn(), Passes._run
    data = labelled_by(model)  # four share a ν
    monkeypatch.setattr(experiment, "plan_for", lambda *_: Plan(max(fits, 1), max(fits, 1)))
    expected = flatness.measure(model, data, **ANY_MODEL)

    def short_of_memory(self, want, *rest):
        if self.size > fits and want > Want.LOGITS:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return run(self, want, *rest)

    monkeypatch.setattr(experiment, "plan_for", lambda *_: Plan(16, 16))
    monkeypatch.setattr(Passes, "_run", short_of_memory)
    if fits:
        found = flatness.measure(model, data, **ANY_MODEL)
        assert figures(found) == figures(expected)
        assert f"at most {fits} " in found.provenance.fallbacks[-1]
    else:
        with refused("out_of_memory"):
            flatness.measure(model, data, **ANY_MODEL)


@pytest.mark.parametrize("form", ["live", "exported"])
def test_a_torch_without_torchscript_gives_the_same_figures(monkeypatch, tmp_path, form):
    model = small_cnn()
    data = labelled_by(model)
    if form == "exported":
        torch.export.save(torch.export.export(model, (data[0][:4],)), model := tmp_path / "model.pt2")
    usual = flatness.measure(model, data, **ANY_MODEL)
    for name in ("load", "script", "trace", "optimized_execution", "Error"):
        monkeypatch.delattr(torch.jit, name)
    monkeypatch.delattr(torch._C, "_create_function_from_graph")
    found = flatness.measure(model, data, **ANY_MODEL)
    assert {*usual.provenance.gains} - {*found.provenance.gains} == {"interpreter"}
    assert_close(found, usual)


def test_a_card_that_torch_cannot_use_is_passed_over_unless_it_is_asked_for(monkeypatch):
    model = nn.Sequential(nn.Flatten(), nn.Linear(432, 2))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "fault_of", lambda device: "no kernel image is available")
    where = flatness.measure(model, labelled_by(model), **ANY_MODEL).provenance
    assert where.device == "cpu"
    assert "no kernel image" in where.fallbacks[0]
    with refused("unknown_device", "no kernel image", "cpu"):
        flatness.measure(model, labelled_by(model), device="cuda", **ANY_MODEL)
