"""The only code that loads an uploaded model. It runs confined, for one job."""

import os
import threading
from pathlib import Path

import torch
from PIL import Image

from flatness.engine.jobs.landscape import landscape_of_split
from flatness.engine.jobs.measurement import measure_split
from flatness.errors import FlatnessError, forbidden_operation, last_line, named
from flatness.inputs.datasets.split import Split
from flatness.schema.leases import Claim, MeasureTask, Outcome
from flatness.schema.results import OnProgress
from worker.messages import CHECKPOINT, DATASET, Message

FILE_BYTES = 2**30  # of any file in the scratch folder

Image.preinit()  # here, the template does it once for all children


def serve_one_job(orders: int, reports: int, output: int, *, files: Path, device: str) -> None:
    for standard in (1, 2):
        os.dup2(output, standard)
    os.chdir(files)
    torch.zeros(1, device=device)  # CUDA takes seconds to start, which is better spent before a job comes
    with open(orders, "rb") as incoming, open(reports, "wb") as outgoing:
        lock = threading.Lock()

        def send(message: Message) -> None:
            with lock:
                outgoing.write(message.model_dump_json().encode() + b"\n")
                outgoing.flush()

        send(Message())
        if line := incoming.readline():
            claim = Claim.model_validate_json(line)
            send(Message(outcome=_outcome(claim, device, lambda progress: send(Message(progress=progress)))))


def _outcome(claim: Claim, device: str, on_progress: OnProgress) -> Outcome:
    task = claim.task
    try:
        split = Split.load(Path(DATASET))
        if isinstance(task, MeasureTask):
            measurement = measure_split(CHECKPOINT, split, task.settings, device=device, on_progress=on_progress)
            return Outcome(attempt=claim.attempt, measurement=measurement)
        landscape = landscape_of_split(CHECKPOINT, split, task.settings, device=device, on_progress=on_progress)
        return Outcome(attempt=claim.attempt, landscape=landscape)
    except Exception as error:
        return Outcome(attempt=claim.attempt, error=_explained(error).problem)


def _explained(error: Exception) -> FlatnessError:
    refusals = ("Permission denied", "Operation not permitted", "cannot be opened", "File too large")
    if any(refusal in str(error.__cause__ or error) for refusal in refusals):
        return forbidden_operation(last_line(error.__cause__ or error))
    return named(error)
