"""A study that grows beside a training loop."""

import copy
import hashlib
import operator
import os
import re
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from flatness.client.connection import is_passing
from flatness.decisions.saturation import saturation
from flatness.decisions.studies.members import TrackedStudy, as_checkpoint, total_failure
from flatness.decisions.studies.naming import labels_for
from flatness.decisions.studies.parts import Part, near_the_lowest
from flatness.decisions.studies.summary import summarise
from flatness.engine.building.foreign import contained
from flatness.engine.devices import Device, chosen_device
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.model.loading import gpu_of, require_callable
from flatness.engine.ranks import is_first_rank
from flatness.errors import FlatnessError
from flatness.library.studying import read_parts
from flatness.locations import replacing
from flatness.schema.datasets import Data
from flatness.schema.keywords import MeasureKeywords, showing
from flatness.schema.results import Measurement, OnProgress
from flatness.schema.service import StudyEntry
from flatness.schema.settings import ResolvedSettings, Settings
from flatness.schema.studies import StudiedCheckpoint, StudyResult
from flatness.subjects import Subjects
from flatness.training.failures import logger, recording_failure, survived, watching_the_timeout
from flatness.training.metrics import logs_of, metrics_of
from flatness.training.remote import Remote

if TYPE_CHECKING:
    from torch import nn


class Epoch(StudiedCheckpoint):
    robust_losses: list[float] | None = None
    checkpoint: str | None = None  # its id on a server
    is_reported: bool = False


class Tracker:
    """Measures a model every few epochs as it trains, logs the figures, and ends with a study.

        tracker = flatness.Tracker(test_loader, every=5, log=writer, epsilon="8/255")
        for epoch in range(100):
            train_one_epoch(model)
            tracker.step(model, epoch)
        print(tracker.finish().best)

    `log` is one logger or a list. `file` gets the study so far after each measurement. With the URL of a `server`,
    `step` only saves the weights. `labels` say which run this is, as in {"method": "trades", "seed": 1}. The other
    options are those of `study`. docs/training.md has the rest.
    """

    @showing(Settings)
    def __init__(
        self,
        data: Data,
        *,
        train_data: Data | None = None,
        every: int = 5,
        log: object = None,
        prefix: str = "flatness",
        file: str | os.PathLike[str] | None = None,
        labels: Mapping[str, Any] | None = None,
        server: str | None = None,
        token: str | None = None,
        device: Device = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> None:
        if not isinstance(every, int) or every < 1:
            raise FlatnessError("invalid_request", f"every: {every!r} is not a whole number of epochs, 1 or more.")
        if not re.fullmatch(r"[A-Za-z_]\w*(/\w+)*", prefix, re.ASCII):
            raise FlatnessError(
                "invalid_request", f"prefix: {prefix!r} is not a name such as flatness or flatness/ema."
            )
        self.every, self.prefix, self.log = every, prefix, log
        logs_of(log)  # for its error
        self._labels = labels_for({"labels": labels}, ["labels"])["labels"]
        self._file, self._device, self._on_progress = _writable(file), device, on_progress
        if device is not None and not server:
            chosen_device(device)
        with contained():  # a loader draws its seed from the global generator
            self._parts, splits = read_parts(data, train_data, Subjects([], options).options)
        self._splits = copy.deepcopy(splits)  # a loop may shuffle its arrays in place
        conditions = [
            (own.model_dump_json(), self._splits[part].sample(own).sha256) for part, own in self._parts.items()
        ]
        self._conditions = hashlib.sha256(repr(conditions).encode()).hexdigest()
        self._remote = Remote(server, token, str(device or "any"), self._parts, self._splits) if server else None
        self._epochs: dict[int, Epoch] = {}  # in order
        self._threads: dict[int, threading.Thread] = {}  # of those that a server has yet to answer for
        self._passed_over: Callable[[], None] | None = None  # measures the latest epoch

    def step(self, model: "nn.Module", epoch: int, *, global_step: int | None = None, force: bool = False) -> None:
        """Call it after each epoch. It measures those that `every` divides, or with `force` this one.

        Loggers get the figures at `global_step`, or else at `epoch`. A failure is logged, and stands in the study.
        """
        require_callable(model)
        if not hasattr(epoch, "__index__"):
            raise FlatnessError("invalid_request", f"epoch: {epoch!r} is not a whole number.")
        if not is_first_rank():
            return
        epoch = operator.index(epoch)
        # A run that goes back to a checkpoint replaces what came after it.
        self._epochs = {number: each for number, each in self._epochs.items() if number < epoch}
        self._threads = {number: each for number, each in self._threads.items() if number < epoch}
        self._passed_over = partial(self._take, model, epoch, global_step)
        with watching_the_timeout():
            if force or epoch % self.every == 0:
                self._passed_over()
            self._report()

    def finish(self) -> StudyResult | None:
        """Measure the last epoch if `step` did not, wait for the server, and give the study. None on other ranks.

        Call it before the model's weights change again. It raises an error only if no epoch could be measured.
        """
        if not is_first_rank():
            return None
        with watching_the_timeout():
            if self._passed_over:
                self._passed_over()
            self._await_server()
            for number, each in self._epochs.items():
                if (
                    self._remote
                    and each.checkpoint
                    and each.error
                    and is_passing(FlatnessError.from_problem(each.error))
                ):
                    each.error, each.is_reported = None, False  # the server may be back
                    self._send(number)
            self._await_server()
        if not self._epochs:
            raise FlatnessError("invalid_request", "There is no epoch to study. Call `step(model, epoch)` after each.")
        study = self._study(final=True)
        if failure := total_failure((each.name, each.error) for each in study.checkpoints):
            raise failure
        if self._remote:
            with survived("the server has no page for the study"):
                study.url = self._remote.publish(study.runs[0].name[:200], self._entries(), self._settings("test"))
        self._save(study)
        return study

    def state_dict(self) -> dict[str, Any]:
        """For a training checkpoint. It holds only text, so `torch.load` takes it with `weights_only`."""
        return {"conditions": self._conditions, "epochs": [each.model_dump_json() for each in self._epochs.values()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`. What a server had not answered by then is asked for again."""
        if state["conditions"] != self._conditions:
            raise FlatnessError(
                "incomparable_results",
                "The checkpoint's epochs were measured on other data or with other options. Give the earlier ones, or "
                "start anew: leave its state out, or give the Lightning callback another `prefix`.",
            )
        if not is_first_rank():
            return
        self._epochs = {int(each.labels["epoch"]): each for each in map(Epoch.model_validate_json, state["epochs"])}
        self._threads, self._passed_over = {}, None
        for number, each in self._epochs.items():
            if each.is_reported or each.error:
                continue
            if self._remote:
                self._send(number)
            else:
                detail = "A server had yet to measure it when the checkpoint was saved. Resume with that `server`."
                each.error = FlatnessError("no_result", detail, 409).problem

    def _take(self, model: "nn.Module", number: int, global_step: int | None) -> None:
        clocks = {"epoch": number} | ({} if global_step is None else {"step": int(global_step)})
        epoch = Epoch(name=f"epoch-{number}", labels=self._labels | clocks)
        with recording_failure(epoch):
            if self._remote:
                epoch.checkpoint = self._remote.snapshot(model, epoch.name)
            else:
                self._measure(epoch, partial(self._measured_here, model))
        self._epochs[number], self._passed_over = epoch, None
        if epoch.checkpoint:
            self._send(number)

    def _measured_here(self, model: "nn.Module", part: Part, settings: ResolvedSettings) -> Measurement:
        device = self._device or gpu_of(model)
        return measure_split(model, self._splits[part], settings, device=device, on_progress=self._on_progress)

    def _measure(self, epoch: Epoch, measure: Callable[[Part, ResolvedSettings], Measurement]) -> None:
        test = measure("test", self._settings("test", epoch))
        epoch.test, epoch.robust_losses = test.result, test.per_example.robust_loss
        for part in self._parts:
            if part == "train" or (part == "held_out" and self._could_be_best(epoch)):
                setattr(epoch, part, measure(part, self._settings(part, epoch)).result)

    def _could_be_best(self, epoch: Epoch) -> bool:
        """So far. Its weights are gone by the time that the contenders are known."""
        ranked = (each for each in (*self._epochs.values(), epoch) if each.is_ranked)
        return epoch.name in near_the_lowest({each.name: each.robust_losses for each in ranked if each.robust_losses})

    def _settings(self, part: Part, *more: Epoch) -> ResolvedSettings:
        """The first result settles an `auto` ε, so that logged curves keep their meaning."""
        first = next((each.test for each in (*self._epochs.values(), *more) if each.test), None)
        settings = self._parts[part]
        return settings.changed(epsilon=first.settings.epsilon, auto_epsilon=False) if first else settings

    def _send(self, number: int) -> None:
        """In a daemon thread, so that a training script that crashes does not wait for the server."""
        remote, epoch = self._remote, self._epochs[number]
        assert remote
        earlier = [*self._threads.values()] if self._settings("test").auto_epsilon else []

        def work() -> None:
            for thread in earlier:
                thread.join()
            with recording_failure(epoch):
                measure = partial(remote.measure, epoch.name, str(epoch.checkpoint), on_progress=self._on_progress)
                self._measure(epoch, measure)

        self._threads[number] = threading.Thread(target=work, daemon=True)
        self._threads[number].start()

    def _await_server(self) -> None:
        self._report()
        while self._threads:
            self._threads[min(self._threads)].join()
            self._report()

    def _report(self) -> None:
        """In the order of the epochs, and in the loop's own thread, where loggers keep their active run."""
        self._threads = {number: thread for number, thread in self._threads.items() if thread.is_alive()}
        pending = min(self._threads, default=float("inf"))
        if not (due := {n: each for n, each in self._epochs.items() if n < pending and not each.is_reported}):
            return
        for each in due.values():
            each.is_reported = True
        self._save(study := self._study(final=False))
        entries = {entry.name: entry for entry in study.checkpoints}
        for number, each in due.items():
            if each.error:
                logger.warning("flatness: %s", FlatnessError.from_problem(each.error).about(each.name))
            elif each.test and each.test.saturated:
                logger.warning("flatness: %s is saturated. %s", each.name, saturation(each.test))
            for log in logs_of(self.log):
                with survived(f"a logger did not take {each.name}"):
                    log(metrics_of(entries[each.name], self.prefix), int(each.labels.get("step", number)))

    def _study(self, *, final: bool) -> TrackedStudy:
        reported = [each for each in self._epochs.values() if each.is_reported]
        losses = {each.name: each.robust_losses for each in reported if each.robust_losses}
        study = summarise([*map(as_checkpoint, reported)], losses.get, final=final)
        return TrackedStudy(**dict(study), robust_losses=losses)

    def _entries(self) -> list[StudyEntry]:
        """For the server. Epochs that were measured here, before a resume, are not among them."""
        return [
            StudyEntry(name=e.name, labels=e.labels, error=e.error, checkpoint=None if e.error else e.checkpoint)
            for e in self._epochs.values()
            if e.error or e.checkpoint
        ]

    def _save(self, study: TrackedStudy) -> None:
        if self._file:
            with survived(f"{self._file} cannot be written"), replacing(self._file) as draft:
                draft.write_text(study.model_dump_json(), "utf-8")


def _writable(file: str | os.PathLike[str] | None) -> Path | None:
    if file is None:
        return None
    path = Path(file).absolute()
    if path.suffix.lower() != ".json":
        raise FlatnessError("invalid_request", f"file: {file} must end in .json, so that `study` can read it.")
    if not os.access(nearest := next(each for each in path.parents if each.exists()), os.W_OK) or nearest.is_file():
        raise FlatnessError("unusable_path", f"{path} cannot be written. Check the path and its permissions.")
    return path
