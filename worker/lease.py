"""A claimed job's line to the server."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from flatness.client.connection import Connection, is_passing
from flatness.errors import FlatnessError
from flatness.schema.leases import Claim, Outcome, Renewal
from flatness.schema.results import Progress
from worker.complaints import Complaints

RENEW_SECONDS = 0.7  # a cancelled job is noticed at the next renewal
REPORT_SECONDS_WHEN_STOPPING = 2
PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.3, 5  # before a request is made again

log = logging.getLogger(__name__)


class Unwanted(Exception):
    """The job was cancelled or given to another attempt, or the worker is stopping."""


class Lease:
    def __init__(self, connection: Connection, claim: Claim, stopping: threading.Event) -> None:
        self._connection, self._claim, self._stopping = connection, claim, stopping
        self._path, self._is_lost = f"/v1/workers/jobs/{claim.job}", False
        self._progress: Progress | None = None
        self._complaints = Complaints(log, job=claim.job)

    @contextmanager
    def renewed(self) -> Iterator[None]:
        over = threading.Event()
        threading.Thread(target=self._renew, args=(over,), name="lease", daemon=True).start()
        try:
            yield
        finally:
            over.set()

    def note(self, progress: Progress) -> None:
        self._progress = progress

    def check_wanted(self) -> None:
        if self._is_lost or self._stopping.is_set():
            raise Unwanted

    def download(self, what: str, target: Path) -> None:
        self._transfer(self._connection.download, what, target, f"Waiting for the {what}")

    def upload(self, what: str, file: Path) -> None:
        try:
            self._transfer(self._connection.upload, what, file, f"The server did not take the {what}")
        except FlatnessError as refusal:
            raise _undeliverable(what, refusal) from None

    def report(self, outcome: Outcome) -> None:
        """Until the server has heard it: a result may be hours of work."""
        give_up = None
        while not self._is_lost and (give_up is None or time.monotonic() < give_up):
            try:
                if self._post("outcome", outcome, timeout=60 if not self._stopping.is_set() else 2):
                    return
            except FlatnessError as refusal:
                if not (outcome.measurement or outcome.landscape):
                    return
                # Another attempt would only make the same result.
                outcome = Outcome(attempt=outcome.attempt, error=_undeliverable("result", refusal).problem)
                continue
            if self._stopping.is_set():
                give_up = give_up or time.monotonic() + REPORT_SECONDS_WHEN_STOPPING
            time.sleep(PAUSE_SECONDS)

    def _transfer(self, move: Callable[..., None], what: str, file: Path, complaint: str) -> None:
        while True:
            try:
                return move(f"{self._path}/{what}", file, self.check_wanted, attempt=self._claim.attempt)
            except FlatnessError as error:
                if _is_final(error):
                    raise
                self._complaints.make(complaint, error)
                self._stopping.wait(min(max(error.retry_after, PAUSE_SECONDS), LONGEST_PAUSE_SECONDS))
            self.check_wanted()

    def _renew(self, over: threading.Event) -> None:
        while not over.wait(min(RENEW_SECONDS, self._claim.lease_seconds / 4)) and not self._is_lost:
            with suppress(FlatnessError):
                self._post("lease", Renewal(attempt=self._claim.attempt, progress=self._progress), timeout=5)

    def _post(self, what: str, body: Outcome | Renewal, timeout: float) -> bool:
        """Whether the server heard it. Raises if it never will."""
        try:
            path, fields = f"{self._path}/{what}", body.model_dump(mode="json")
            return self._connection.request("POST", path, json=fields, timeout=timeout).status_code == 204
        except FlatnessError as error:
            self._is_lost |= error.code in ("lease_lost", "unauthorized", "forbidden")
            if error.code != "lease_lost":
                self._complaints.make(f"The server did not take the {what}", error)
            if error.status < 500 and _is_final(error):
                raise
            return False


def _undeliverable(what: str, refusal: FlatnessError) -> FlatnessError:
    detail = f"The job was measured, but its {what} cannot be delivered. {refusal.detail}"
    return FlatnessError(refusal.code, detail, refusal.status)


def _is_final(error: FlatnessError) -> bool:
    """What a proxy answers says nothing about the job, unless it is a limit on size."""
    return not is_passing(error) and error.code != "unexpected_answer"
