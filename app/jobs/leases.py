"""Jobs as workers see them. A job belongs to one attempt at a time, for as long as that attempt renews its lease."""

import logging
from collections.abc import Callable
from datetime import datetime, timedelta

from sqlalchemy import delete, func, or_, select
from sqlalchemy.orm import Session

from app.access.tokens import Caller
from app.http.uploads import Upload
from app.jobs.pool import entrusted_to, live_workers
from app.jobs.queue import Order, Queue, bind, loosen
from app.storage.database import Database
from app.storage.files import Files, needed_files, synced
from app.storage.tables import DetailRow, JobRow, WorkerRow, now
from flatness.errors import FlatnessError
from flatness.revision import engine_revision
from flatness.schema.leases import Claim, Outcome, Renewal, WorkerInfo, kind_of
from flatness.schema.service import ALL_PROJECTS, Worker
from flatness.service.settings import ServerSettings

MOST_CRASHES = 3  # of a job's child process
MOST_LAPSES = 10  # of its lease: a lost worker is seldom the job's fault

log = logging.getLogger(__name__)


class Leases:
    def __init__(
        self,
        database: Database,
        queue: Queue,
        files: Files,
        settings: ServerSettings,
        on_start: Callable[[Session, JobRow], None],
    ) -> None:
        """`on_start` is called within each claim, once the job is bound to its worker's kind of device."""
        self._database, self._queue, self._length = database, queue, timedelta(seconds=settings.lease_seconds)
        self._files, self._on_start, self._engine = files, on_start, engine_revision()
        self._points_limit = settings.max_upload_bytes

    def claim(self, worker: WorkerInfo, caller: Caller) -> Claim | None:
        if worker.engine != self._engine:
            self.heartbeat(worker, caller)
            raise self._mismatch(f"The worker's engine is {worker.engine or 'older'}")
        with self._database.write() as session:
            row = _seen(session, worker, caller)
            # A worker that asks for a job holds none, so the answer to its last claim never reached it.
            for job in session.scalars(
                select(JobRow).filter_by(status="running", worker=worker.name, holder=caller.id)
            ):
                self._lapse(session, job)
            chosen = _next_job(session, row)
            if chosen is None:
                return None
            chosen.status, chosen.attempt, chosen.started = "running", chosen.attempt + 1, now()
            chosen.worker, chosen.holder, chosen.lease_ends = worker.name, caller.id, now() + self._length
            bind(session, chosen, kind_of(worker.device))
            self._on_start(session, chosen)
        log.info("Job started", extra={"job": chosen.id, "attempt": chosen.attempt, "worker": worker.name})
        return Claim(
            job=chosen.id,
            attempt=chosen.attempt,
            lease_seconds=self._length.total_seconds(),
            checkpoint=chosen.checkpoint,
            dataset=chosen.dataset_sha256,
            task={"kind": chosen.kind, "settings": chosen.settings},
            points_limit=self._points_limit if chosen.keep_points else 0,
        )

    def renew(self, identifier: str, renewal: Renewal, caller: Caller) -> None:
        with self._database.write() as session:
            job = _held(session, identifier, renewal.attempt, caller)
            job.lease_ends = now() + self._length
            job.progress = renewal.progress.model_dump() if renewal.progress else job.progress

    def held(self, identifier: str, attempt: int, caller: Caller) -> Order:
        """A worker may fetch only the files of the job that it holds."""
        with self._database.read() as session:
            return Order.of(_held(session, identifier, attempt, caller))

    def take_points(self, identifier: str, attempt: int, upload: Upload, caller: Caller) -> None:
        size = synced(upload.path).stat().st_size
        with self._database.write() as session:
            job = _held(session, identifier, attempt, caller)
            job.points_sha256, job.points_bytes = upload.sha256, size
            self._files.keep(session, upload.path, upload.sha256)

    def unneeded(self, hashes: list[str], caller: Caller) -> list[str]:
        with self._database.read() as session:
            return sorted({*hashes} - needed_files(session, _served_by(caller)))

    def conclude(self, identifier: str, outcome: Outcome, caller: Caller) -> None:
        if outcome.error and outcome.error.code == "file_missing":  # the worker may have got other bytes
            self._files.drop_if_damaged(self.held(identifier, outcome.attempt, caller).checkpoint)
        measurement = outcome.measurement
        details = measurement and measurement.model_dump(include={"per_example", "pictures"})
        with self._database.write() as session:
            job = _held(session, identifier, outcome.attempt, caller)
            result = measurement.result if measurement else outcome.landscape
            made = result and result.provenance
            # As when the server was upgraded while the job ran.
            if made and (made.engine, kind_of(made.device)) != (self._engine, job.device_kind):
                error = self._mismatch(f"The result is from the engine {made.engine} on {kind_of(made.device)}")
                result, outcome = None, Outcome(attempt=outcome.attempt, error=error.problem, retry=True)
            if result:
                if not result.settings.answers(Order.of(job).settings):
                    raise FlatnessError("invalid_request", "The result was made under other settings than the job's.")
                if job.keep_points and not job.points_sha256:
                    raise FlatnessError("invalid_request", "The job has `keep_points`. Send its points first.")
                job.result = result.model_dump()
                if details:
                    session.add(DetailRow(id=job.id, **details))
                self._queue.end(session, job, "succeeded")
            elif outcome.error and not outcome.retry:
                self._queue.end(session, job, "failed", outcome.error)
            elif outcome.error and job.crashes + 1 >= MOST_CRASHES:
                detail = f"The job was tried {MOST_CRASHES} times. {outcome.error.detail}"
                self._queue.end(session, job, "failed", outcome.error.model_copy(update={"detail": detail}))
            else:
                job.crashes += outcome.error is not None
                self._queue.requeue(session, job)

    def requeue_lapsed(self, by: datetime) -> None:
        lapsed = select(JobRow).filter_by(status="running").where(JobRow.lease_ends < by)
        with self._database.read() as session:
            if session.scalar(lapsed) is None:
                return
        with self._database.write() as session:
            for job in session.scalars(lapsed):
                self._lapse(session, job)

    def adopt_queued(self) -> None:
        """At start. Jobs that an earlier release queued will be run by this engine, so they get its fingerprints."""
        with self._database.read() as session:
            queued = session.scalars(select(JobRow).filter_by(status="queued"))
            outdated = [job.id for job in queued if job.fingerprint != Order.of(job).fingerprint(job.device_kind)]
        for identifier in outdated:
            with self._database.write() as session:
                if (job := session.get(JobRow, identifier)) and job.status == "queued":
                    loosen(session, job)

    def heartbeat(self, worker: WorkerInfo, caller: Caller) -> None:
        with self._database.write() as session:
            _seen(session, worker, caller)

    def workers(self, project: str | None = None) -> list[Worker]:
        """Those that are alive, and that serve `project` if one is given."""
        with self._database.read() as session:
            busy = {*map(tuple, session.execute(select(JobRow.holder, JobRow.worker).filter_by(status="running")))}
            return [
                Worker(
                    **{name: getattr(row, name) for name in (*WorkerInfo.model_fields, "seen")},
                    busy=(row.holder, row.name) in busy,
                    matches_server=row.engine == self._engine,
                )
                for row in live_workers(session)
                if project is None or row.project in (project, ALL_PROJECTS)
            ]

    def serving(self, project: str | None = None) -> list[Worker]:
        """Those of `workers` that are given jobs."""
        return [worker for worker in self.workers(project) if worker.matches_server]

    def queued(self) -> dict[str, int]:
        """By the device that the jobs ask for."""
        with self._database.read() as session:
            counts = select(JobRow.device, func.count()).filter_by(status="queued").group_by(JobRow.device)
            return dict(session.execute(counts).all())

    def _mismatch(self, finding: str) -> FlatnessError:
        detail = f"{finding}, and the server's is {self._engine}. Install the same release of flatness on both."
        return FlatnessError("engine_mismatch", detail, 409)

    def _lapse(self, session: Session, job: JobRow) -> None:
        job.lapses += 1
        if job.lapses < MOST_LAPSES:
            return self._queue.requeue(session, job)
        error = FlatnessError(
            "worker_lost",
            f"{MOST_LAPSES} workers vanished while they held this job. It may exhaust their machine: look at their "
            "logs, and lower FLATNESS_JOB_MEMORY_BYTES.",
            500,
        )
        return self._queue.end(session, job, "failed", error.problem)


def _next_job(session: Session, worker: WorkerRow) -> JobRow | None:
    """Projects take turns: the one that has gone longest without a start is next."""
    on_its_kind = or_(JobRow.device_kind.is_(None), JobRow.device_kind == kind_of(worker.device))
    fits = (JobRow.status == "queued", on_its_kind, entrusted_to(worker.project, worker.confined))
    projects = session.scalars(select(JobRow.project).where(*fits).distinct()).all()

    def last_turn(project: str) -> float:
        started = session.scalar(select(func.max(JobRow.started)).filter_by(project=project))
        return started.timestamp() if started else 0

    if not projects:
        return None
    mine = select(JobRow).where(*fits, JobRow.project == min(projects, key=last_turn))
    return session.scalar(mine.order_by(JobRow.priority, JobRow.id).limit(1))


def _held(session: Session, identifier: str, attempt: int, caller: Caller) -> JobRow:
    job = session.get(JobRow, identifier)
    if job is None or (job.status, job.attempt, job.holder) != ("running", attempt, caller.id):
        raise FlatnessError("lease_lost", "This attempt does not hold the job: it ended, or moved on. Drop it.", 409)
    return job


def _served_by(caller: Caller) -> str:
    return caller.project if caller.role == "worker" else ALL_PROJECTS


def _seen(session: Session, worker: WorkerInfo, caller: Caller) -> WorkerRow:
    row = session.scalar(select(WorkerRow).filter_by(holder=caller.id, name=worker.name))
    if row is None:
        session.execute(delete(WorkerRow).where(WorkerRow.seen < now() - timedelta(days=1)))
        session.add(row := WorkerRow(holder=caller.id, name=worker.name))
    row.project = _served_by(caller)
    row.device, row.confined, row.engine, row.seen = worker.device, worker.confined, worker.engine, now()
    return row
