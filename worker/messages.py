"""What a worker and its child say to each other, as lines of JSON. The worker believes nothing unvalidated."""

from pydantic import BaseModel

from flatness.errors import ProblemDetails
from flatness.limits import GIB
from flatness.schema.leases import Claim, Outcome
from flatness.schema.results import Gain, Progress, Provenance

CHECKPOINT, DATASET = "checkpoint", "dataset"  # in the slot's folder of files
POINTS = "points"  # in its scratch folder, where the child of a job with `keep_points` leaves them
AFTER_AN_EXPORT = b"e"  # the byte with which the worker lets the template collect a child that had one
FILES, SCRATCH = "files", "scratch"  # the slot's two folders


def scratch_bytes(claim: Claim | None) -> int:
    """How much a child may write."""
    return GIB + (claim.points_limit if claim else 0)


class Assignment(BaseModel):
    """The one thing that a child does: a job or, without `claim`, the trial."""

    claim: Claim | None = None
    without: tuple[Gain, ...] = ()


class Message(BaseModel):
    """With no field, it says that the child is ready."""

    progress: Progress | None = None
    outcome: Outcome | None = None
    trial: Provenance | ProblemDetails | None = None
