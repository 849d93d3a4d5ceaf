"""What a worker and its child say to each other, as lines of JSON. The worker believes nothing unvalidated."""

from pydantic import BaseModel

from flatness.schema.leases import Outcome
from flatness.schema.results import Progress

CHECKPOINT, DATASET = "checkpoint", "dataset"  # in the slot's folder of files
FILES, SCRATCH = "files", "scratch"  # the slot's two folders


class Message(BaseModel):
    """With neither field, it says that the child is ready."""

    progress: Progress | None = None
    outcome: Outcome | None = None
