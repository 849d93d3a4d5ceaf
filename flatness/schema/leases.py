"""What a worker and the server say to each other. docs/architecture.md has the sequence."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from flatness.errors import ProblemDetails
from flatness.schema.requests import explained
from flatness.schema.results import Landscape, Measurement, Progress
from flatness.schema.settings import ResolvedLandscapeSettings, ResolvedSettings

Sha256 = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$"), explained("an upload's `id`, which is its SHA-256")]
DeviceKind = Literal["cpu", "cuda"]


def kind_of(device: str) -> DeviceKind:
    """Of a worker's device, or of a result's."""
    return "cuda" if device.startswith("cuda") else "cpu"


class WorkerInfo(BaseModel):
    """One worker slot, which runs one job at a time."""

    name: str = Field(pattern=r"^[A-Za-z0-9_.:@-]{1,200}$")
    device: str = Field(pattern=r"^(cpu|cuda:[0-9]{1,2})$")
    confined: bool = Field(description="A worker that cannot confine its child is given only an admin's uploads.")
    engine: str | None = Field(None, pattern=r"^[0-9a-f]{1,64}$", description="Its engine's revision.")


class MeasureTask(BaseModel):
    kind: Literal["measure"] = "measure"
    settings: ResolvedSettings


class LandscapeTask(BaseModel):
    kind: Literal["landscape"] = "landscape"
    settings: ResolvedLandscapeSettings


Task = Annotated[MeasureTask | LandscapeTask, Field(discriminator="kind")]


class Claim(BaseModel):
    """A job, leased to one worker. `checkpoint` and `dataset` are the hashes of the two stored files."""

    job: str
    attempt: int
    lease_seconds: float
    checkpoint: Sha256
    dataset: Sha256
    task: Task
    points_limit: int = Field(0, description="If the job keeps its points: the most bytes that their file may have.")


class Renewal(BaseModel):
    attempt: int
    progress: Progress | None = None


class Outcome(BaseModel):
    """How an attempt ended. With no result and no error, the worker is stopping and hands the job back."""

    attempt: int
    measurement: Measurement | None = None
    landscape: Landscape | None = None
    error: ProblemDetails | None = None
    retry: bool = Field(False, description="The error may not be the job's fault: its child was killed, say.")
