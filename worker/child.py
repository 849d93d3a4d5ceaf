"""The only code that loads an uploaded model. It runs confined, for one job."""

import os
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from PIL import Image

from flatness.engine.devices import fault_of
from flatness.engine.jobs.landscape import landscape_of_split
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.jobs.trial import trial
from flatness.errors import FlatnessError, ProblemDetails, forbidden_operation, last_line, named
from flatness.inputs import points
from flatness.inputs.datasets import stored
from flatness.revision import engine_revision
from flatness.schema.leases import Claim, MeasureTask, Outcome
from flatness.schema.results import Gain, Measurement, OnProgress
from flatness.service.confinement import process
from worker.messages import CHECKPOINT, DATASET, POINTS, Assignment, Message, scratch_bytes

Image.preinit()  # here, the template does it once for all children
engine_revision()  # of the code that is loaded, whatever is installed later


def import_what_exports_need() -> None:
    """It takes longer than a small job, so the template does it for all children once exports turn out to be in use."""
    for name in ("torch._dynamo", "torch._export.serde.serialize", "torch.export.pt2_archive._package"):
        with suppress(ImportError):
            import_module(name)


def serve_one_job(orders: int, reports: int, output: int, *, files: Path, scratch: Path, device: str) -> None:
    for standard in (1, 2):
        os.dup2(output, standard)
    os.chdir(files)
    if fault := fault_of(device):  # CUDA takes seconds to start, which is better spent before a job comes
        raise RuntimeError(fault)
    with open(orders, "rb") as incoming, open(reports, "wb") as outgoing:
        lock = threading.Lock()

        def send(message: Message) -> None:
            with lock:
                outgoing.write(message.model_dump_json().encode() + b"\n")
                outgoing.flush()

        send(Message())
        if line := incoming.readline():
            assignment = Assignment.model_validate_json(line)
            claim, without = assignment.claim, assignment.without
            process.limit(file_bytes=scratch_bytes(claim))
            if claim is None:
                send(_trial(device, without))
            else:
                outcome = _outcome(claim, scratch, device, without, lambda each: send(Message(progress=each)))
                send(Message(outcome=outcome))


def _trial(device: str, without: tuple[Gain, ...]) -> Message:
    try:
        return Message(trial=trial(device, without))
    except Exception as error:
        return Message(trial=named(error).problem)


def _outcome(claim: Claim, scratch: Path, device: str, without: tuple[Gain, ...], on_progress: OnProgress) -> Outcome:
    task, keeps = claim.task, claim.points_limit > 0
    try:
        split = stored.load(Path(DATASET))
        if isinstance(task, MeasureTask):
            measurement = measure_split(
                CHECKPOINT,
                split,
                task.settings,
                keep_points=keeps,
                device=device,
                on_progress=on_progress,
                without=without,
            )
            fault = _leave_points(measurement, scratch / POINTS) if keeps else None
            return Outcome(attempt=claim.attempt, measurement=None if fault else measurement, error=fault)
        landscape = landscape_of_split(
            CHECKPOINT, split, task.settings, device=device, on_progress=on_progress, without=without
        )
        return Outcome(attempt=claim.attempt, landscape=landscape)
    except Exception as error:
        return Outcome(attempt=claim.attempt, error=_explained(error).problem)


def _leave_points(measurement: Measurement, file: Path) -> ProblemDetails | None:
    try:
        points.save(measurement, file)
    except OSError as error:
        detail = f"The worker cannot write the job's points ({last_line(error)}). Free its disk, or ask for less."
        return FlatnessError("worker_failed", detail, 500).problem
    return None


def _explained(error: Exception) -> FlatnessError:
    refusals = ("Permission denied", "Operation not permitted", "cannot be opened", "File too large")
    if any(refusal in str(error.__cause__ or error) for refusal in refusals):
        return forbidden_operation(last_line(error.__cause__ or error))
    return named(error)
