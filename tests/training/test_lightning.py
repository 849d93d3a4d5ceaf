"""The callback in real Lightning runs, with TensorBoard's and MLflow's logs read back."""

import copy

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger
from torch import nn

import flatness
from flatness.lightning import FlatnessCallback
from tests.material import refused
from tests.training.runs import SNIPPETS, TINY, classifier, examples, loader, losses, scalars

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


class WithoutForward(lightning.LightningModule):
    def __init__(self, scale=1.0):
        super().__init__()
        self.network, self.outputs = classifier(scale), []

    def training_step(self, batch):
        self.outputs.append({"loss": nn.functional.cross_entropy(self.network(batch[0]), batch[1])})  # with a history
        return self.outputs[-1]["loss"]

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Module(WithoutForward):
    def forward(self, images):
        return self.network(images)


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")


def test_a_run_logs_to_tensorboard_and_mlflow_and_resumes_with_its_results(tmp_path):
    board, flow = TensorBoardLogger("board", version=0), MLFlowLogger(tracking_uri=f"file:{tmp_path}/mlruns")

    def fit(epochs, **resuming):
        callback, saver = (
            FlatnessCallback(loader(), every=2, **TINY),
            ModelCheckpoint("saved", "{epoch}", save_top_k=-1),
        )
        trainer = lightning.Trainer(max_epochs=epochs, logger=[board, flow], callbacks=[callback, saver], **QUIET)
        trainer.fit(module := Module(), loader(seed=1), **resuming)
        return trainer, module, callback

    first = losses(fit(2)[2].study)
    trainer, module, callback = fit(4, ckpt_path="saved/epoch=1.ckpt")
    found = losses(callback.study)
    assert found == first | {2: found[2], 3: flatness.measure(module.network, loader(), **TINY).robust_loss.value}
    by_step = {2 * (epoch + 1): loss for epoch, loss in found.items()}
    assert scalars(board.log_dir, "flatness/robust_loss") == pytest.approx(by_step)
    history = flow.experiment.get_metric_history(flow.run_id, "flatness/robust_loss")
    assert {metric.step: metric.value for metric in history} == by_step
    assert module.trainer is trainer
    trainer.test(module, loader(), ckpt_path="saved/epoch=1.ckpt", verbose=False)
    assert losses(callback.tracker.finish()) == found
    assert losses(fit(2, ckpt_path="saved/epoch=1.ckpt")[2].study) == first  # nothing is left to train


def test_the_manuals_callback_runs(capsys):
    exec(SNIPPETS[1], {"module": Module(), "epochs": 1, "test_loader": loader(8), "train_loader": loader(8)})
    assert capsys.readouterr().out.endswith("epoch-0\n")
    assert flatness.study(["runs/seed1/flatness.json"]).best == "epoch-0"


def test_a_module_without_forward_is_refused_at_once_or_measured_by_a_submodule():
    def fit(module, **options):
        callback = FlatnessCallback(examples(), **TINY, **options)
        trainer = lightning.Trainer(max_steps=1, logger=False, enable_checkpointing=False, callbacks=callback, **QUIET)
        trainer.fit(module, loader())
        return callback

    with refused("model_failed", "no `forward`", "network"):
        fit(WithoutForward())
    with refused("invalid_request", "Did you mean 'network'"):
        fit(WithoutForward(), model="netwrk")
    assert fit(WithoutForward(), model="network").study.best == "epoch-0"
    diverged = fit(Module(float("nan")))
    with refused("non_finite_weights"):
        _ = diverged.study


def test_under_weight_averaging_the_model_that_is_saved_is_measured():
    callbacks = [callback := FlatnessCallback(examples(), **TINY), WeightAveraging()]
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, callbacks=callbacks, **QUIET)
    trainer.fit(module := Module(), loader())
    assert losses(callback.study) == {0: flatness.measure(module, examples(), **TINY).robust_loss.value}


def test_a_compiled_forward_or_submodule_is_measured_as_the_plain_model_is():
    plain = Module()
    whole, inner = copy.deepcopy(plain), copy.deepcopy(plain)
    whole.forward = torch.compile(whole.forward, backend="eager")  # as Lightning leaves a compiled module
    inner.network = torch.compile(inner.network, backend="eager")
    tracker = flatness.Tracker(examples(8), every=1, **TINY)
    for epoch, module in enumerate((plain, whole, inner)):
        tracker.step(module, epoch)
    found = losses(tracker.finish())
    assert found == dict.fromkeys(range(3), found[0])
