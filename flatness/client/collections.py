"""The API's resources, one class for each kind."""

import os
import secrets
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from flatness.client.connection import Connection
from flatness.decisions.gate.runs import listed, run_of
from flatness.decisions.studies.members import Measured, measured_fields
from flatness.decisions.studies.naming import path_of
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256, first_bytes
from flatness.locations import replacing
from flatness.schema.datasets import Data, Decoding
from flatness.schema.models import Building
from flatness.schema.rankings import Ranking
from flatness.schema.results import Measurement, OnProgress, Progress
from flatness.schema.service import (
    Baseline,
    BaselineMove,
    BaselineRequest,
    Check,
    Checkpoint,
    CheckRequest,
    Dataset,
    DatasetUpload,
    Job,
    JobRequest,
    Kept,
    LandscapeRequest,
    NewToken,
    Study,
    StudyEntry,
    StudyRequest,
    Token,
    TokenRequest,
    Work,
)
from flatness.schema.studies import Labels
from flatness.subjects import Model, Shape, Subjects, name_of, names_among

Item = TypeVar("Item", bound=BaseModel)
AnyWork = TypeVar("AnyWork", bound=Work)
File = str | os.PathLike[str]


def uploaded(upload: Callable[[], str]) -> dict[str, Any]:
    """For a study's entry: the checkpoint's id, or the error of a file that fails alone."""
    try:
        return {"checkpoint": upload()}
    except FlatnessError as error:
        if error.status not in (413, 422):
            raise
        return {"error": error.problem}


def require_torch() -> None:
    if not find_spec("torch"):
        raise FlatnessError(
            "missing_extra", "Tensors need torch. Run `pip install torch`, or give `points_file` for their file alone."
        )


class Collection(Generic[Item]):
    kind: type[Item]
    path: str

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def list(self, **filters: str | None) -> Iterator[Item]:
        """Newest first. Pages are fetched as they are needed."""
        return self._pages(self.path, filters)

    def get(self, identifier: str, **params: Any) -> Item:
        return self._call("GET", self._at(identifier), params=params)

    def delete(self, identifier: str, **params: Any) -> None:
        self._connection.request("DELETE", self._at(identifier), params=params)

    def _at(self, identifier: str, rest: str = "") -> str:
        return f"{self.path}/{quote(identifier, safe='').replace('.', '%2E')}{rest}"

    def _call(self, method: str, path: str, body: BaseModel | None = None, **options: Any) -> Item:
        response = self._connection.request(
            method, path, json=body and body.model_dump(mode="json", exclude_unset=True), **options
        )
        return self.kind.model_validate_json(response.content)

    def _pages(self, path: str, params: dict[str, Any]) -> Iterator[Item]:
        cursor = None
        while True:
            page = self._connection.request("GET", path, params={**params, "cursor": cursor}).json()
            yield from map(self.kind.model_validate, page["items"])
            if not (cursor := page["next"]):
                return


class Works(Collection[AnyWork]):
    def wait(self, identifier: str, on_progress: OnProgress | None = None) -> AnyWork:
        """Until it has ended, in whatever way."""
        while not (work := self._standing(identifier, 0.5 if on_progress else 30)).is_finished:
            if on_progress:
                started = work.progress if work.status == "running" and not work.waiting else None
                on_progress(started or Progress(stage=(work.waiting or work.status)[:100], fraction=0))
        return work

    def _standing(self, identifier: str, seconds: float) -> AnyWork:
        return self.get(identifier, wait=seconds)

    def cancel(self, identifier: str) -> AnyWork:
        return self._call("POST", self._at(identifier, "/cancel"))

    def _submit(self, request: BaseModel, path: str | None = None) -> AnyWork:
        return self._call("POST", path or self.path, request, headers={"Idempotency-Key": secrets.token_hex(16)})


class Checkpoints(Collection[Checkpoint]):
    kind, path = Checkpoint, "/v1/checkpoints"

    def upload(
        self, file: Model, name: str | None = None, *, shape: Shape | None = None, **building: Any
    ) -> Checkpoint:
        """Sends nothing if the server has it already. `building` is `architecture` and `weights_key`.

        What is no TorchScript or `torch.export` file is exported first, for images of `shape`: channels, height, width.
        """
        with Subjects([file], dict(Building.parse(building))).as_file(file, shape) as path:
            try:
                if not (stored := self.get(file_sha256(path))).needs_upload:
                    return stored
            except FlatnessError as error:
                if error.code != "unknown_checkpoint":
                    raise
            return self._call("POST", self.path, file=path, params={"name": (name or name_of(file))[-200:]})


class Datasets(Collection[Dataset]):
    kind, path = Dataset, "/v1/datasets"

    def upload(self, name: str, file: Data, **options: Any) -> Dataset:
        """`options` are `replace`, and those of decoding, such as `split` and `resize`."""
        # These bring NumPy, which most commands do without.
        from flatness.inputs.datasets import stored
        from flatness.inputs.datasets.reading import is_self_contained
        from flatness.inputs.datasets.sources import open_split

        query = DatasetUpload.parse({"name": name, **options})
        if isinstance(file, str | os.PathLike) and is_self_contained(Path(file)):
            first_bytes(Path(file))  # for its error
            return self._call("POST", self.path, file=Path(file), params=query.model_dump())
        with tempfile.TemporaryDirectory() as folder:
            stored.save(
                open_split(Path(file) if isinstance(file, str) else file, Decoding.of(query)),
                decoded := Path(folder, "split"),
            )
            return self.upload(name, decoded, split=query.split, replace=query.replace)


class Jobs(Works[Job]):
    kind, path = Job, "/v1/jobs"

    def submit(self, request: JobRequest | LandscapeRequest) -> Job:
        return self._submit(request, "/v1/landscapes" if isinstance(request, LandscapeRequest) else None)

    def measurement(self, identifier: str) -> Measurement:
        """The result with its per-example values."""
        response = self._connection.request("GET", self._at(identifier, "/measurement"))
        return Measurement.model_validate_json(response.content)

    def save_points(self, identifier: str, file: File) -> None:
        """Download the safetensors file of a job with `keep_points`."""
        with replacing(Path(file)) as draft:
            self._connection.download(self._at(identifier, "/points"), draft)

    def with_points(self, identifier: str, file: File | None = None) -> Measurement:
        """The measurement of a job with `keep_points`, and its tensors, which need torch. `file` keeps the download."""
        from flatness.inputs import points  # it brings NumPy, which most commands do without

        require_torch()
        with tempfile.TemporaryDirectory() as folder:
            self.save_points(identifier, path := Path(file or Path(folder, "points")))
            return points.load(self.measurement(identifier), path)

    def compare(self, identifiers: Sequence[str]) -> Ranking:
        """Rank the models of finished measurements."""
        response = self._connection.request("GET", "/v1/comparison", params={"job": [*identifiers]})
        return Ranking.model_validate_json(response.content)


class Checks(Works[Check]):
    kind, path = Check, "/v1/checks"

    def submit(self, request: CheckRequest) -> Check:
        return self._submit(request)


class Studies(Works[Study]):
    kind, path = Study, "/v1/studies"

    def submit(self, request: StudyRequest) -> Study:
        return self._submit(request)

    def add(
        self,
        identifier: str,
        file: Model | Measured,
        name: str | None = None,
        labels: Mapping[str, Any] | None = None,
        **exporting: Any,
    ) -> Study:
        """Add a checkpoint or its result to an open study. `exporting` is as for `checkpoints.upload`.

        A file that is refused raises its error, and is in the study with it until another takes its name.
        """
        model: Any = file
        fields = measured_fields(file)
        path = path_of(file) if isinstance(file, str | os.PathLike) else None
        name = name or (None if path or fields else name_of(model))
        fields = fields or uploaded(lambda: Checkpoints(self._connection).upload(model, **exporting).id)
        entry = StudyEntry.parse(fields | {"name": name, "path": None if name else path, "labels": labels})
        if not entry.error:
            return self.enter(identifier, entry)
        with suppress(FlatnessError):
            self.enter(identifier, entry)
        raise FlatnessError.from_problem(entry.error)

    def enter(self, identifier: str, entry: StudyEntry) -> Study:
        return self._call("POST", self._at(identifier, "/checkpoints"), entry)

    def _standing(self, identifier: str, seconds: float) -> Study:
        """A result that grows would be made anew for each look at the progress."""
        study = self.get(identifier, wait=seconds, result=False)
        return self.get(identifier) if study.is_finished else study

    def close(self, identifier: str) -> Study:
        return self._call("POST", self._at(identifier, "/close"))


class Baselines(Collection[Baseline]):
    kind, path = Baseline, "/v1/baselines"

    def set(
        self,
        name: str,
        file: Model | Sequence[Model],
        labels: Labels | None = None,
        *,
        epsilon: float | str | None = None,
        norm: str = "linf",
        **exporting: Any,
    ) -> Baseline:
        """Several files are runs of one recipe. `exporting` is as for `checkpoints.upload`."""
        move = BaselineMove.parse({"name": name, "labels": labels or {}, "epsilon": epsilon, "norm": norm})
        files = listed(file)
        uploads = (Checkpoints(self._connection).upload(each, **exporting).id for each in files)
        runs = [*map(run_of, uploads, names_among(files))]
        return self._call("PUT", self._at(name), BaselineRequest.parse(dict(Kept.of(move), checkpoint=runs)))

    def history(self, name: str) -> Iterator[Baseline]:
        return self._pages(self._at(name, "/history"), {})


class Tokens(Collection[Token]):
    kind, path = Token, "/v1/tokens"

    def create(self, name: str, role: str = "user", project: str | None = None) -> NewToken:
        request = TokenRequest.parse({"name": name, "role": role, "project": project})
        return NewToken.model_validate_json(self._connection.request("POST", self.path, json=dict(request)).content)
