"""The HTTP API's requests and resources. docs/api.md lists the endpoints."""

from datetime import datetime
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, computed_field, model_validator

from flatness.errors import ProblemDetails
from flatness.schema.checks import MOST_RUNS, Comparison, Policy, Run, Sides, Verdict
from flatness.schema.choices import NORMS
from flatness.schema.datasets import Contents, Decoding
from flatness.schema.leases import Sha256, WorkerInfo
from flatness.schema.requests import Request, explained, one_of
from flatness.schema.results import Landscape, Progress, Result
from flatness.schema.settings import (
    LandscapeSettings,
    Number,
    ResolvedLandscapeSettings,
    ResolvedSettings,
    Settings,
    SplitName,
)
from flatness.schema.studies import Labels, Name, StudyLabels, StudyResult

Item = TypeVar("Item")

Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
UNFINISHED: tuple[Status, ...] = ("queued", "running")
Role = Literal["admin", "user", "read_only", "worker"]
Device = Literal["any", "gpu"]
ALL_PROJECTS = "*"

# These stand in URLs and, for a local baseline, in a path.
Handle = Annotated[
    str,
    StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_. -]*$", max_length=100),
    explained("a name of up to 100 letters, digits, dots, hyphens and underscores"),
]
BaselineName = Annotated[
    str,
    StringConstraints(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]*$", max_length=63),
    explained("a name of up to 63 letters, digits, dots, hyphens and underscores"),
]

MOST_ENTRIES = 300  # of a study, in one request
EXAMPLE_ID = "9f2c" * 16


class Resource(BaseModel):
    model_config = ConfigDict(from_attributes=True, defer_build=True)


class Page(BaseModel, Generic[Item]):
    """Newest first."""

    items: list[Item]
    next: str | None = Field(description="Pass it as `cursor` for the following page. None on the last.")


class Checkpoint(Resource):
    id: str = Field(description="The file's SHA-256.")
    created: datetime
    name: str
    size: int
    format: Literal["torchscript", "export"]
    needs_upload: bool = Field(
        False, description="Its file is missing, or the caller is an admin and only others have uploaded it."
    )


class Dataset(Resource, Contents):
    name: str
    split: str
    created: datetime
    sha256: str = Field(description="Of the decoded images and labels.")
    needs_upload: bool = Field(False, description="Its file is missing.")


class DatasetUpload(Decoding):
    name: Handle
    replace: bool = Field(False, description="Put these images in place of others under the same name and split.")


class Subject(Request):
    checkpoint: Sha256 = Field(description="The `id` of an upload.")
    dataset: Handle = Field(description="A built-in name, or that of an upload.")
    device: Annotated[Device, one_of(Device)] = Field("any", description="`gpu` waits for a worker that has one.")


class JobRequest(Settings, Subject):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"checkpoint": EXAMPLE_ID, "dataset": "cifar10", "epsilon": "8/255"}]}
    )

    keep_points: bool = Field(False, description="Keep the adversarial images and the worst ν, for a download.")


class LandscapeRequest(LandscapeSettings, Subject):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"checkpoint": EXAMPLE_ID, "dataset": "cifar10", "direction": "adversarial"}]}
    )


class Work(Resource):
    """Something that takes time: a job, a check or a study."""

    id: str
    status: Status
    created: datetime
    progress: Progress | None = None
    error: ProblemDetails | None = None
    url: str | None = Field(None, description="Its page.")
    waiting: str | None = Field(None, description="Why no live worker can take it, if none can.")

    @property
    def is_finished(self) -> bool:
        return self.status not in UNFINISHED


class Job(Work):
    kind: Literal["measure", "landscape"]
    checkpoint: str
    checkpoint_name: str
    dataset: str
    settings: ResolvedSettings | ResolvedLandscapeSettings
    device: Device
    attempt: int = Field(description="How often a worker has taken it.")
    worker: str | None
    started: datetime | None
    finished: datetime | None
    result: Result | Landscape | None
    keep_points: bool = False
    points_bytes: int | None = Field(None, description="The size of its points' file, while the server has one.")
    repeated: bool = Field(False, description="In the answer to a request: an identical one had made this job.")


def _several(each: str) -> tuple[object, ...]:
    """Read one of a baseline's runs, or a list of them."""
    listed = BeforeValidator(
        lambda value: [] if value is None else value if isinstance(value, list | tuple) else [value],
        json_schema_input_type=str | list[str | Run] | None,
    )
    return Field(max_length=MOST_RUNS), listed, explained(f"{each}, or a list of up to {MOST_RUNS}")


class CheckRequest(Settings, Subject):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {"checkpoint": EXAMPLE_ID, "baseline": "main", "dataset": "cifar10", "labels": {"branch": "x"}}
            ]
        }
    )

    checkpoint_name: Name | None = Field(None, description="What to call the candidate. Default: the upload's name.")
    baseline: Annotated[list[Sha256 | BaselineName | Run], *_several("an upload's `id` or a baseline's name")] = Field(
        [], description="An upload's `id`, or a baseline's name. A list of them is runs of one recipe."
    )
    policy: Policy = Policy()
    labels: Labels = {}


class Check(Work, Sides):
    """`status` says whether the check could be made."""

    checkpoint: str
    checkpoint_name: str
    baseline_checkpoint: str | None = Field(description="That of its first run.")
    dataset: str
    labels: Labels
    settings: ResolvedSettings = Field(description="Of its first look.")
    policy: Policy
    device: Device
    look: int = Field(description="The present one, from 1. The early look is 0.")
    candidate_job: str
    baseline_job: str | None
    result: Comparison | None

    @property
    def baseline(self) -> str:
        """Its name, or else those of its runs."""
        return self.baseline_name or ", ".join(str(run.name) for run in self.baseline_runs)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def verdict(self) -> Verdict | None:
        return self.result.verdict if self.result else None


class Kept(Request):
    """What a baseline keeps besides its checkpoints. A move that gives no `epsilon` keeps the one before."""

    labels: Labels = {}
    epsilon: Annotated[Literal["auto"] | Number, explained("a number, a fraction or auto")] | None = Field(
        None, description="For the checks that give none, or auto."
    )
    norm: Annotated[str, one_of(NORMS)] = Field("linf", description="That `epsilon` is for.")

    @model_validator(mode="after")
    def _is_a_threat(self) -> Self:
        Settings.model_validate({"norm": self.norm, "epsilon": self.epsilon})
        if self.epsilon is None and self.norm != "linf":
            raise ValueError("A baseline keeps a `norm` only with its `epsilon`. Give that too.")
        return self

    def after(self, before: "Baseline | None") -> dict[str, Any]:
        """Its fields, in a move from `before`."""
        threat = before if before and self.epsilon is None else self
        return {"labels": self.labels, "epsilon": threat.epsilon, "norm": threat.norm}


class BaselineRequest(Kept):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"checkpoint": EXAMPLE_ID, "labels": {"commit": "4e1f"}}]}
    )

    checkpoint: Annotated[list[Sha256 | Run], Field(min_length=1), *_several("an upload's `id`")] = Field(
        description="An upload's `id`. A list of them is runs of one recipe."
    )


class BaselineMove(Kept):
    name: BaselineName


class Baseline(Resource):
    """Where a name pointed from `created` on. `checkpoint` is that of its first run."""

    name: str
    created: datetime
    checkpoint: str
    checkpoint_name: str
    runs: list[Run] = []
    labels: Labels
    epsilon: Literal["auto"] | float | None = None
    norm: str = "linf"

    @model_validator(mode="after")
    def _has_a_run(self) -> Self:
        self.runs = self.runs or [Run(checkpoint=self.checkpoint, name=self.checkpoint_name[-200:])]
        return self


class StudyEntry(Request):
    """An upload to measure, a result that was measured elsewhere, or the error of a file that was refused."""

    checkpoint: Sha256 | None = None
    test: Result | None = Field(None, description="In place of `checkpoint`: its result on test examples.")
    train: Result | None = Field(None, description="With `test`, for the robust generalisation gap.")
    robust_losses: list[float] | None = Field(None, description="Of each example of `test`, to pair differences.")
    error: ProblemDetails | None = Field(None, description="In place of `checkpoint`: why it could not be uploaded.")
    name: Name | None = Field(None, description="Unique in the study. Default: what tells its `path` from the others.")
    path: Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=1000)] | None = Field(
        None, description="Where the file came from. Default: the upload's name."
    )
    labels: StudyLabels = Field({}, description="`epoch` orders a run, and `seed` tells a method's runs apart.")

    @model_validator(mode="after")
    def _is_one_thing(self) -> Self:
        if sum(each is not None for each in (self.checkpoint, self.test, self.error)) != 1:
            raise ValueError("Give one of `checkpoint`, `test` and `error`.")
        if not (self.checkpoint or self.name or self.path):
            raise ValueError("An entry without a `checkpoint` needs a `name`.")
        if (self.train or self.robust_losses) and not self.test:
            raise ValueError("`train` and `robust_losses` go with `test`.")
        if self.test and self.robust_losses is not None and len(self.robust_losses) != self.test.settings.examples:
            raise ValueError("`robust_losses` must have one value for each example of `test`.")
        return self


class StudyRequest(Settings):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [
                {
                    "dataset": "cifar10",
                    "train_dataset": "cifar10",
                    "checkpoints": [{"checkpoint": EXAMPLE_ID, "labels": {"epoch": 10}}],
                }
            ]
        }
    )

    name: Name = "study"
    dataset: Handle | None = Field(None, description="A study of results needs none.")
    train_dataset: Handle | None = Field(None, description="For the robust generalisation gap.")
    train_split: SplitName | None = Field(None, description="Default: `train`, or an upload's only split.")
    device: Annotated[Device, one_of(Device)] = "any"
    checkpoints: list[StudyEntry] = Field([], max_length=MOST_ENTRIES)
    open: bool = Field(False, description="Take more checkpoints, until the study is closed.")


class Study(Work):
    """`result` grows as checkpoints are measured. A listing leaves it out."""

    name: str
    dataset: str = Field(description="Empty for a study of results that names none.")
    train_dataset: str | None = None
    train_split: str | None = None
    settings: ResolvedSettings | None = Field(None, description="On test examples. None for a study of results.")
    open: bool
    checkpoints: int
    result: StudyResult | None = None


class TokenRequest(Request):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"name": "nightly CI", "role": "user", "project": "vision"}]}
    )

    name: Name
    role: Annotated[Role, one_of(Role)] = "user"
    project: BaselineName | Literal["*"] | None = Field(
        None, description="Default: the caller's, or for a worker `*`: every one. A reader of `*` sees all metrics."
    )

    @model_validator(mode="after")
    def _writes_to_one_project(self) -> Self:
        if self.project == ALL_PROJECTS and self.role not in ("worker", "read_only"):
            raise ValueError("Only a worker's token, or a read-only one for /metrics, may have the project `*`.")
        return self


class Token(Resource):
    id: str
    created: datetime
    name: str
    role: Role
    project: str
    revoked: datetime | None


class NewToken(Token):
    token: str = Field(description="Shown this once. The server keeps only its hash.")


class Worker(WorkerInfo):
    model_config = ConfigDict(from_attributes=True)

    seen: datetime
    busy: bool
    matches_server: bool = Field(True, description="A worker with another engine than the server's is given no job.")


class Cleanup(Request):
    older_than_days: float = Field(
        ge=0, le=36500, description="Since a checkpoint was last uploaded or measured, or a job's points were made."
    )
    dry_run: bool = False


class Cleaned(BaseModel):
    checkpoints: int
    points: int = Field(0, description="How many jobs lose their points.")
    bytes: int
