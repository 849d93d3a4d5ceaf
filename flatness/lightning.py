"""The tracker as a Lightning callback."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from flatness.engine.model.loading import require_callable
from flatness.errors import FlatnessError, nearest
from flatness.schema.datasets import Data
from flatness.schema.studies import StudyResult
from flatness.training.failures import logger
from flatness.training.tracker import Tracker

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from torch import nn
else:
    # Lightning comes under two names, and the Trainer of each takes only callbacks of its own.
    _NAMES = [name for name in ("lightning.pytorch", "pytorch_lightning") if find_spec(name.partition(".")[0])]
    if not _NAMES:
        raise FlatnessError("missing_extra", 'The callback needs Lightning. Run `pip install "flatness[lightning]"`.')
    Callback = type("Callback", tuple(import_module(name).Callback for name in _NAMES), {})


class FlatnessCallback(Callback):
    """Takes what `flatness.Tracker` takes, and logs to the trainer's loggers unless `log` names others.

    `model` names the submodule to measure, such as "ema". After `fit`, rank 0 has the study in `study`.
    """

    def __init__(self, data: Data, *, model: str = "", **options: Any) -> None:
        self.tracker, self._model = Tracker(data, **options), model
        self._has_own_loggers = self.tracker.log is not None
        self._resumed: dict[str, Any] | None = None
        self._outcome: StudyResult | FlatnessError | None = None

    @property
    def study(self) -> StudyResult | None:
        """Raises the error of a run in which no epoch could be measured."""
        if isinstance(self._outcome, FlatnessError):
            raise self._outcome
        return self._outcome

    @property
    def state_key(self) -> str:
        return f"FlatnessCallback[{self.tracker.prefix}]"

    def state_dict(self) -> dict[str, Any]:
        return self.tracker.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._resumed = state_dict

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._resumed = None  # `trainer.test` loads a checkpoint too, and resumes nothing

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        require_callable(self._measured(trainer, pl_module))
        if not self._has_own_loggers:
            self.tracker.log = trainer.loggers
        if self._resumed:
            self.tracker.load_state_dict(self._resumed)
            self._resumed = None

    def on_train_epoch_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        epoch, step = trainer.current_epoch, trainer.global_step
        # Now and not at the end, so that the last checkpoint has it.
        is_last = epoch + 1 == trainer.max_epochs or step == trainer.max_steps
        self.tracker.step(self._measured(trainer, pl_module), epoch, global_step=step, force=is_last)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        try:
            self._outcome = self.tracker.finish()
        except FlatnessError as error:  # the callbacks after this one have yet to save the model
            logger.warning("flatness: %s", error)
            self._outcome = error

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._resumed:  # from a checkpoint that left no epoch to train, so neither hook was called
            self.on_train_start(trainer, pl_module)
            self.on_train_end(trainer, pl_module)

    def _measured(self, trainer: Any, module: "nn.Module") -> "nn.Module":
        # `WeightAveraging` has the trainer validate and save its average, in place of the module's own weights.
        for callback in trainer.callbacks:
            average: Any = getattr(callback, "_average_model", None)
            if hasattr(average, "n_averaged"):  # torch's AveragedModel
                module = average.module
        parts: dict[str, nn.Module] = dict(module.named_modules(remove_duplicate=False))
        if self._model not in parts:
            advice = nearest(self._model, filter(None, parts))
            raise FlatnessError("invalid_request", f"model: There is no submodule '{self._model}'. {advice}")
        return parts[self._model]
