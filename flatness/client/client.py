"""The library's four functions, done by a server."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, Unpack

from flatness.client.collections import (
    AnyWork,
    Baselines,
    Checkpoints,
    Checks,
    Datasets,
    File,
    Jobs,
    Studies,
    Tokens,
    Works,
)
from flatness.client.connection import Connection
from flatness.decisions.gate.local import is_baseline_name
from flatness.decisions.studies.naming import names_of
from flatness.errors import FlatnessError, cancelled
from flatness.inputs.archives import file_sha256
from flatness.schema.checks import Comparison, Policy
from flatness.schema.datasets import Decoding, decoding_in, settings_in
from flatness.schema.keywords import LandscapeKeywords, MeasureKeywords, showing
from flatness.schema.results import Landscape, OnProgress, Result
from flatness.schema.service import CheckRequest, Cleaned, JobRequest, LandscapeRequest, StudyRequest, Worker
from flatness.schema.settings import AnyOptions, LandscapeSettings, Settings
from flatness.schema.studies import Labels, StudiedCheckpoint, StudyResult


class Client:
    """`server` and `token` default to FLATNESS_SERVER and FLATNESS_TOKEN, or to a server on this machine.

    In the four methods that wait for a result, a model is a file, and `data` is a file or a dataset's name.
    """

    def __init__(self, server: str | None = None, token: str | None = None, retry_seconds: float | None = None) -> None:
        self.connection = connection = Connection(server, token, retry_seconds)
        self.checkpoints, self.datasets, self.jobs = Checkpoints(connection), Datasets(connection), Jobs(connection)
        self.checks, self.baselines = Checks(connection), Baselines(connection)
        self.studies, self.tokens = Studies(connection), Tokens(connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    @showing(Settings)
    def measure(
        self,
        model: File,
        data: File,
        *,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Result:
        request = JobRequest.parse(self._subject(Settings, options, device, data, model))
        result: Result = _result(self.jobs, self.jobs.submit(request), on_progress)
        return result

    @showing(LandscapeSettings)
    def landscape(
        self,
        model: File,
        data: File,
        *,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[LandscapeKeywords],
    ) -> Landscape:
        request = LandscapeRequest.parse(self._subject(LandscapeSettings, options, device, data, model))
        result: Landscape = _result(self.jobs, self.jobs.submit(request), on_progress)
        return result

    @showing(Settings)
    def check(
        self,
        model: File,
        data: File,
        *,
        baseline: File | None = None,
        policy: Policy | Mapping[str, Any] | None = None,
        labels: Labels | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Comparison:
        fields = self._subject(Settings, options, device, data, model) | {
            "policy": policy or {},
            "labels": labels or {},
        }
        if baseline is not None and not is_baseline_name(baseline):
            try:
                baseline = self.checkpoints.upload(baseline).id
            except FlatnessError as error:
                raise error.about("The baseline") from None
        request = CheckRequest.parse(fields | {"baseline": baseline})
        result: Comparison = _result(self.checks, self.checks.submit(request), on_progress)
        return result

    @showing(Settings)
    def study(
        self,
        models: Sequence[File],
        data: File,
        *,
        train_data: File | None = None,
        labels: Mapping[str, Labels] | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> StudyResult:
        fields, entries, refused = self._subject(Settings, options, device, data), [], []
        if train_data is not None:
            fields["train_dataset"] = self._dataset(train_data, decoding_in(options).changed(split="train"))
        for name, model in zip(names_of([Path(model) for model in models]), models, strict=True):
            entry = {"name": name, "labels": (labels or {}).get(name, {})}
            try:
                entries.append(entry | {"checkpoint": self.checkpoints.upload(model).id})
            except FlatnessError as error:
                if error.status not in (413, 422):  # else it is about this file, which fails alone
                    raise
                refused.append(StudiedCheckpoint(**entry, error=error.problem))
        if not entries:
            return StudyResult(checkpoints=refused)
        name = Path(os.path.commonpath([Path(model).absolute().parent for model in models])).name or "study"
        request = StudyRequest.parse(fields | {"name": name, "checkpoints": entries})
        result: StudyResult = _result(self.studies, self.studies.submit(request), on_progress)
        return result.model_copy(update={"checkpoints": [*result.checkpoints, *refused]})

    def workers(self) -> list[Worker]:
        return [Worker.model_validate(worker) for worker in self.connection.request("GET", "/v1/workers").json()]

    def clean_up(self, older_than_days: float, *, dry_run: bool = False) -> Cleaned:
        request = {"older_than_days": older_than_days, "dry_run": dry_run}
        return Cleaned.model_validate(self.connection.request("POST", "/v1/cleanup", json=request).json())

    def _subject(
        self,
        kind: type[AnyOptions],
        options: Mapping[str, Any],
        device: str | None,
        data: File,
        model: File | None = None,
    ) -> dict[str, Any]:
        """A request's fields. The options are checked before anything is uploaded."""
        device = str(device or "any")
        fields = dict(
            settings_in(kind, options), device={"cpu": "any", "cuda": "gpu"}.get(device.split(":")[0], device)
        )
        if model is not None:
            fields["checkpoint"] = self.checkpoints.upload(model).id
        return fields | {"dataset": self._dataset(data, decoding_in(options))}

    def _dataset(self, data: File, decoding: Decoding) -> str:
        """A file is uploaded once, under a name that its content and decoding give it."""
        path = Path(data)
        if isinstance(data, str) and not path.is_file() and not re.search(r"/|\.(npz|zip|parquet)$", data):
            decoding.require_plain()
            return data
        digest = hashlib.sha256((file_sha256(path) + decoding.model_dump_json()).encode()).hexdigest()
        name = f"{re.sub('[^A-Za-z0-9]+', '-', path.stem).strip('-')[:60] or 'data'}-{digest[:12]}"
        try:
            return self.datasets.get(name, split=decoding.split).name
        except FlatnessError as error:
            if error.code != "unknown_dataset":
                raise
        return self.datasets.upload(name, path, **dict(decoding)).name


def _result(works: Works[AnyWork], work: AnyWork, on_progress: OnProgress | None) -> Any:
    ended: Any = works.wait(work.id, on_progress)
    if ended.error:
        raise FlatnessError.from_problem(ended.error)
    if ended.status == "cancelled":
        raise cancelled(work.id)
    return ended.result
