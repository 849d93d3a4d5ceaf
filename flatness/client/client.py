"""The library's functions, done by a server."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, Unpack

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
    require_torch,
    uploaded,
)
from flatness.client.connection import Connection
from flatness.decisions.gate.local import is_baseline_name
from flatness.decisions.gate.runs import listed, run_of
from flatness.decisions.several import compared, rereadable, with_one_epsilon
from flatness.decisions.studies.members import Measured, by_name, measured_entries, no_data
from flatness.decisions.studies.naming import labels_for
from flatness.errors import FlatnessError, cancelled, concerning
from flatness.schema.checks import Comparison, Policy
from flatness.schema.datasets import Data, settings_in
from flatness.schema.keywords import LandscapeKeywords, MeasureKeywords, showing
from flatness.schema.models import is_on_a_hub
from flatness.schema.rankings import Ranking
from flatness.schema.results import Landscape, Measurement, OnProgress, Result
from flatness.schema.service import (
    MOST_ENTRIES,
    CheckRequest,
    Cleaned,
    Job,
    JobRequest,
    LandscapeRequest,
    StudyEntry,
    StudyRequest,
    Work,
    Worker,
)
from flatness.schema.settings import MOST_EXAMPLES, LandscapeSettings, Options, ResolvedSettings, Settings
from flatness.schema.studies import Labels, StudyResult
from flatness.subjects import Model, Subjects, name_of, names_among

if TYPE_CHECKING:
    from flatness.client.uploading import Source


class Client:
    """`server` and `token` default to FLATNESS_SERVER and FLATNESS_TOKEN, or to a server on this machine.

    The methods that wait for a result take what the library's functions take, and an uploaded dataset's name. A
    model that is no TorchScript or `torch.export` file is built and exported here, which needs torch.
    """

    def __init__(self, server: str | None = None, token: str | None = None, retry_seconds: float | None = None) -> None:
        self.connection = connection = Connection(server, token, retry_seconds)
        self.checkpoints, self.datasets, self.jobs = Checkpoints(connection), Datasets(connection), Jobs(connection)
        self.checks, self.baselines = Checks(connection), Baselines(connection)
        self.studies, self.tokens = Studies(connection), Tokens(connection)
        self.on_submitted: Callable[[Work], None] = lambda work: None  # hears of work before it is waited for

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.connection.close()

    @showing(Settings)
    def measure(
        self,
        model: Model,
        data: Data,
        *,
        keep_points: bool = False,
        points_file: File | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Result:
        """With `keep_points` it is a `Measurement` with tensors. `points_file` gets their file, and needs no torch."""
        if keep_points:
            require_torch()
        kept = {"keep_points": True} if keep_points or points_file else {}
        job = self.jobs.submit(JobRequest.parse(self._job(Settings, model, data, device, options) | kept))
        result: Result = self._result(self.jobs, job, on_progress)
        if keep_points:
            return self.jobs.with_points(job.id, points_file)
        if points_file:
            self.jobs.save_points(job.id, points_file)
        return result

    @showing(LandscapeSettings)
    def landscape(
        self,
        model: Model,
        data: Data,
        *,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[LandscapeKeywords],
    ) -> Landscape:
        request = LandscapeRequest.parse(self._job(LandscapeSettings, model, data, device, options))
        result: Landscape = self._result(self.jobs, self.jobs.submit(request), on_progress)
        return result

    @showing(Settings)
    def check(
        self,
        model: Model,
        data: Data,
        *,
        baseline: Model | Sequence[Model] | None = None,
        policy: Policy | Mapping[str, Any] | None = None,
        labels: Labels | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Comparison:
        """`baseline` may be a list of runs of one recipe."""
        names = [each for each in listed(baseline) if is_baseline_name(each)]
        unnamed = [each for each in listed(baseline) if not is_baseline_name(each)]
        policy, subjects = Policy.parse(policy or {}), Subjects([model, *unnamed], options)
        asked = settings_in(Settings, subjects.options)
        source = self._source(data, subjects, asked)
        dataset = source.sent(partial(_looks, asked, policy, bool(names or unnamed)))
        candidate = run_of(source.checkpoint_of(model), name_of(model))
        with concerning("The baseline"):
            runs = [*map(run_of, map(source.checkpoint_of, unnamed), names_among(unnamed))]
        fields = request_fields(asked, device) | {"checkpoint": candidate.checkpoint, "checkpoint_name": candidate.name}
        fields |= {"dataset": dataset, "baseline": [*names, *runs], "policy": policy, "labels": labels or {}}
        result: Comparison = self._result(self.checks, self.checks.submit(CheckRequest.parse(fields)), on_progress)
        return result

    @showing(Settings)
    def compare(
        self,
        models: Sequence[File] | Mapping[str, Model],
        data: Data,
        *,
        own: Mapping[str, Mapping[str, Any]] | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> Ranking:
        return compared(partial(self._measurement, device=device), models, data, own, options, on_progress)

    @showing(Settings)
    def study(
        self,
        models: Sequence[File] | Mapping[str, Model | Measured],
        data: Data | None = None,
        *,
        train_data: Data | None = None,
        labels: Mapping[str, Mapping[str, Any]] | None = None,
        device: str | None = None,
        on_progress: OnProgress | None = None,
        **options: Unpack[MeasureKeywords],
    ) -> StudyResult:
        members = by_name(models)
        labelled, fields = labels_for(labels, [*members]), {"name": _title(models)}
        # Results are large, so each goes in a request of its own.
        entries, at_once = measured_entries(members, labelled, {"train_data": train_data, **options}), 0
        if not entries:
            if data is None:
                raise no_data()
            data = rereadable(data)
            chosen = with_one_epsilon(partial(self.measure, device=device), members, data, options, on_progress)
            subjects = Subjects(members.values(), chosen)
            asked = settings_in(Settings, subjects.options)
            test = self._source(data, subjects, asked)
            fields |= request_fields(asked, device) | {"dataset": test.sent(partial(_parts, asked))}
            if train_data is not None:
                train = self._source(train_data, subjects, asked.changed(split="train"))
                fields["train_dataset"] = train.sent(lambda _: _parts(asked, MOST_EXAMPLES)[:1])
            for name, model in members.items():
                upload = uploaded(partial(test.checkpoint_of, model))
                entries.append(StudyEntry.parse(upload | {"name": name, "labels": labelled[name]}))
            at_once = MOST_ENTRIES
        first, rest = entries[:at_once], entries[at_once:]
        study = self.studies.submit(StudyRequest.parse({**fields, "checkpoints": first, "open": bool(rest)}))
        for entry in rest:
            self.studies.enter(study.id, entry)
        if rest:
            self.studies.close(study.id)
        result: StudyResult = self._result(self.studies, study, on_progress)
        return result

    def workers(self) -> list[Worker]:
        return [Worker.model_validate(worker) for worker in self.connection.request("GET", "/v1/workers").json()]

    def clean_up(self, older_than_days: float, *, dry_run: bool = False) -> Cleaned:
        request = {"older_than_days": older_than_days, "dry_run": dry_run}
        return Cleaned.model_validate(self.connection.request("POST", "/v1/cleanup", json=request).json())

    def _measurement(
        self, model: Model, data: Data, device: str | None, on_progress: OnProgress | None, **options: Any
    ) -> Measurement:
        job = self.jobs.submit(JobRequest.parse(self._job(Settings, model, data, device, options)))
        self._result(self.jobs, job, on_progress)
        return self.jobs.measurement(job.id)

    def _result(self, works: Works[AnyWork], work: AnyWork, on_progress: OnProgress | None) -> Any:
        self.on_submitted(work)
        ended: Any = works.wait(work.id, on_progress)
        if ended.error:
            raise FlatnessError.from_problem(ended.error).seen_at(None if isinstance(work, Job) else work.url)
        if ended.status == "cancelled":
            raise cancelled(work.id)
        return ended.result

    def _source(self, data: Data, subjects: Subjects, asked: Options) -> "Source":
        from flatness.client.uploading import Source  # it brings NumPy, which most commands do without

        return Source(self.datasets, self.checkpoints, data, subjects, asked)

    def _job(
        self,
        kind: type[Settings | LandscapeSettings],
        model: Model,
        data: Data,
        device: str | None,
        options: Mapping[str, Any],
    ) -> dict[str, Any]:
        """A request's fields. The options are checked before anything is uploaded."""
        subjects = Subjects([model], options)
        asked: Any = settings_in(kind, subjects.options)
        source = self._source(data, subjects, asked)
        dataset = source.sent(lambda size: [asked.resolved(size)])
        return request_fields(asked, device) | {
            "dataset": dataset,
            "checkpoint": source.checkpoint_of(model),
        }


def _title(models: Sequence[File] | Mapping[str, object]) -> str:
    """The folder that holds the files."""
    paths = () if isinstance(models, Mapping) else by_name(models).values()
    folders = [Path(path).absolute().parent for path in paths if not is_on_a_hub(path)]
    return (Path(os.path.commonpath(folders)).name if folders else "") or "study"


def request_fields(settings: Options, device: str | None) -> dict[str, Any]:
    device = str(device or "any")
    given = {name: value for name, value in settings if name in settings.model_fields_set}
    return dict(given, device={"cpu": "any", "cuda": "gpu"}.get(device.split(":")[0], device))


# Planning brings NumPy, which most commands do without.


def _looks(asked: Settings, policy: Policy, has_baseline: bool, size: int) -> list[ResolvedSettings]:
    from flatness.decisions.gate.looks import plan_looks

    return [look.settings for look in plan_looks(asked.resolved(size), size, policy, has_baseline=has_baseline)]


def _parts(asked: Settings, size: int) -> list[ResolvedSettings]:
    from flatness.decisions.studies.parts import plan_parts

    return [*plan_parts(asked, size, None, None).values()]
