"""A run's epochs, measured by a server. Exporting changes the state of the whole process, so only it holds the loop."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flatness.client.client import Client, request_fields
from flatness.client.uploading import Source
from flatness.decisions.studies.parts import Part
from flatness.engine.building.exporting import Exporter
from flatness.errors import FlatnessError, cancelled
from flatness.inputs.archives import file_sha256
from flatness.inputs.datasets.split import Split
from flatness.schema.results import Measurement, OnProgress
from flatness.schema.service import MOST_ENTRIES, JobRequest, StudyEntry, StudyRequest
from flatness.schema.settings import ResolvedSettings
from flatness.subjects import Subjects
from flatness.training.failures import logger

if TYPE_CHECKING:
    from torch import nn


class Snapshot:
    """A file that waits for its upload. Two epochs may have the same weights, so their threads take turns."""

    def __init__(self, name: str) -> None:
        self.file = Path(tempfile.mkdtemp(prefix="flatness-"), name)
        self.lock = threading.Lock()
        self.remove = weakref.finalize(self, shutil.rmtree, self.file.parent, ignore_errors=True)


class Remote:
    def __init__(
        self,
        server: str,
        token: str | None,
        device: str,
        parts: Mapping[Part, ResolvedSettings],
        splits: Mapping[Part, Split],
    ) -> None:
        self._server, self._token, self._device = server, token, device
        JobRequest.parse(request_fields(parts["test"], device) | {"checkpoint": "0" * 64, "dataset": "any"})
        channels, height, width = splits["test"].contents.shape
        self._exporter = Exporter((channels, height, width))
        self._unsent: dict[str, Snapshot] = {}  # by id
        self._datasets = {part: self._sent(splits[part], parts, part) for part in parts}

    def __getstate__(self) -> dict[str, Any]:
        """A spawned rank makes its own connection."""
        return {name: value for name, value in vars(self).items() if name != "_client"}

    def snapshot(self, model: "nn.Module", name: str) -> str:
        """The id that it will have on the server. It waits on disk, so a slow server costs no memory."""
        snapshot = Snapshot(f"{name}.pt2")
        self._exporter.export(model, snapshot.file)
        if self._unsent.setdefault(checkpoint := file_sha256(snapshot.file), snapshot) is not snapshot:
            snapshot.remove()
        return checkpoint

    def measure(
        self, name: str, checkpoint: str, part: Part, settings: ResolvedSettings, on_progress: OnProgress | None
    ) -> Measurement:
        self._upload(checkpoint)
        fields = request_fields(settings, self._device) | {"checkpoint": checkpoint, "dataset": self._datasets[part]}
        job = self._client.jobs.submit(JobRequest.parse(fields))
        if job.waiting:
            logger.warning("flatness: %s waits. %s", name, job.waiting)
        job = self._client.jobs.wait(job.id, on_progress)
        if job.status != "succeeded":
            raise FlatnessError.from_problem(job.error) if job.error else cancelled(job.id)
        return self._client.jobs.measurement(job.id)

    def publish(self, name: str, entries: Sequence[StudyEntry], settings: ResolvedSettings) -> str | None:
        """The page of a study on the server. Its jobs are those that are done already."""
        fields = {"name": name, "dataset": self._datasets["test"], "train_dataset": self._datasets.get("train")}
        fields |= request_fields(settings, self._device)
        studies = self._client.studies
        study = studies.submit(StudyRequest.parse({**fields, "checkpoints": entries[:MOST_ENTRIES], "open": True}))
        for entry in entries[MOST_ENTRIES:]:
            studies.enter(study.id, entry)
        return studies.close(study.id).url

    def _upload(self, checkpoint: str) -> None:
        if snapshot := self._unsent.get(checkpoint):
            with snapshot.lock:
                if snapshot.remove.alive:
                    self._client.checkpoints.upload(snapshot.file)
                    del self._unsent[checkpoint]
                    snapshot.remove()

    def _sent(self, split: Split, parts: Mapping[Part, ResolvedSettings], part: Part) -> str:
        data: Any = split
        source = Source(self._client.datasets, self._client.checkpoints, data, Subjects([], {}), parts[part])
        return source.sent(lambda _: [*parts.values()])

    @cached_property
    def _client(self) -> Client:
        return Client(self._server, self._token)
