"""What a woken worker does: claim jobs and run them, until there are none."""

import logging
import threading
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from flatness.client.connection import Connection
from flatness.errors import FlatnessError, last_line
from flatness.revision import engine_revision
from flatness.schema.leases import Claim, Outcome, WorkerInfo
from worker.cache import Cache, content_hash
from worker.complaints import Complaints
from worker.lease import Lease, Unwanted
from worker.messages import CHECKPOINT, DATASET
from worker.slot import Crash, Slot

HEARTBEAT_SECONDS = 5
TIDY_SECONDS = 20
MOST_ASKED = 1000  # files in one request
CLAIM, HASHES = TypeAdapter[Claim | None](Claim | None), TypeAdapter(list[str])

log = logging.getLogger(__name__)


class JobLoop:
    def __init__(self, info: WorkerInfo, connection: Connection, cache: Cache, slot: Slot) -> None:
        self._info, self._connection, self._cache, self._slot = info, connection, cache, slot
        self.stopping, self._complaints = threading.Event(), Complaints(log)

    def drain(self) -> None:
        """If the server is away this just returns: it will send another wake-up."""
        while not self.stopping.is_set():
            try:
                self._slot.prepare()
                answer = self._connection.request("POST", "/v1/workers/claim", json=dict(self._info), timeout=30)
                claim = CLAIM.validate_json(answer.content)
            except (FlatnessError, Crash, ValidationError) as error:
                return self._complaints.make("Cannot claim a job", error)
            if claim is None:
                return None
            self._run(claim)
        return None

    def beat(self) -> None:
        self._connection.request("POST", "/v1/workers/heartbeat", json=dict(self._info), timeout=5)

    def keep_beating(self, file: Path | None) -> None:
        """`file` is touched while the server hears this worker, for a container's health check."""
        while not self.stopping.wait(HEARTBEAT_SECONDS):
            try:
                self.beat()
                if file:
                    file.touch()
            except (FlatnessError, OSError) as error:
                self._complaints.make("The server does not take the heartbeat", error)

    def keep_tidying(self) -> None:
        while not self.stopping.wait(TIDY_SECONDS):
            try:
                self._cache.tidy(self._unwanted)
            except (FlatnessError, OSError, ValidationError) as error:
                self._complaints.make("Cannot drop deleted files from the cache", error)

    def _unwanted(self, hashes: list[str]) -> set[str]:
        parts = (hashes[first : first + MOST_ASKED] for first in range(0, len(hashes), MOST_ASKED))
        answers = (self._connection.request("POST", "/v1/workers/files", json=part, timeout=30) for part in parts)
        return {each for answer in answers for each in HASHES.validate_json(answer.content)}

    def _run(self, claim: Claim) -> None:
        lease, about = Lease(self._connection, claim, self.stopping), {"job": claim.job, "attempt": claim.attempt}
        log.debug("Running a job", extra=about)
        with lease.renewed():
            try:
                outcome = self._attempt(claim, lease)
            finally:
                self._slot.clear()
            lease.report(outcome)
        if outcome.error:
            log.info("The job's attempt failed", extra=about | {"code": outcome.error.code})

    def _fetch(self, claim: Claim, lease: Lease) -> None:
        def checkpoint(target: Path) -> str:
            for _ in range(2):
                lease.download("checkpoint", target)
                if content_hash(target) == claim.checkpoint:
                    return claim.checkpoint
            raise FlatnessError(
                "file_missing", "The server's copy of the checkpoint is damaged. Upload the file again.", 410
            )

        def examples(target: Path) -> str:
            lease.download("examples", target)
            return content_hash(target)

        settings = claim.task.settings
        part = f"{claim.dataset}-{engine_revision()}-{'last' if settings.held_out else 'first'}-{settings.examples}"
        self._cache.place(claim.checkpoint, self._slot.files / CHECKPOINT, checkpoint)
        self._cache.place(part, self._slot.files / DATASET, examples)

    def _attempt(self, claim: Claim, lease: Lease) -> Outcome:
        try:
            self._fetch(claim, lease)
            outcome = self._slot.run(claim, lease.note, lease.check_wanted)
            if claim.points_limit and outcome.measurement:
                lease.upload("points", self._slot.points_of(outcome.measurement))
            return outcome
        except Unwanted:
            return Outcome(attempt=claim.attempt)
        except FlatnessError as error:
            return Outcome(attempt=claim.attempt, error=error.problem)
        except Crash as crash:
            fault = FlatnessError(
                "job_crashed", f"{crash} Try the model with `flatness measure`, without a server.", 500
            )
        except OSError as error:
            fault = FlatnessError("worker_failed", f"The worker cannot hold the job's files ({last_line(error)}).", 500)
        return Outcome(attempt=claim.attempt, error=fault.problem, retry=True)
