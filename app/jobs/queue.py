"""Putting jobs into the queue and ending them, inside a caller's transaction."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Self, get_args

from sqlalchemy import Select, event, func, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.http.waiting import Endings
from app.jobs.wakeups import Wakeups
from app.storage.queries import of_project
from app.storage.tables import CheckJobRow, CheckRow, JobRow, StudyJobRow, StudyRow, now
from flatness.decisions.fingerprint import fingerprint
from flatness.errors import FlatnessError, ProblemDetails
from flatness.presets import likely_passes
from flatness.schema.leases import DeviceKind
from flatness.schema.service import UNFINISHED, Status
from flatness.schema.settings import ResolvedLandscapeSettings, ResolvedSettings, Settings
from flatness.service.settings import ServerSettings

log = logging.getLogger(__name__)


class Purpose(IntEnum):
    """Within a project, a lower one goes first."""

    CHECK = 0
    JOB = 1
    STUDY = 2


@dataclass(frozen=True)
class Order:
    """What to run."""

    project: str
    checkpoint: str
    dataset: str
    dataset_sha256: str
    settings: ResolvedSettings | ResolvedLandscapeSettings
    device: str

    @classmethod
    def of(cls, job: JobRow) -> Self:
        """Settings that an earlier release stored get the defaults of the fields that they lack."""
        settings = (ResolvedSettings if job.kind == "measure" else ResolvedLandscapeSettings).parse(job.settings)
        return cls(job.project, job.checkpoint, job.dataset, job.dataset_sha256, settings, job.device)

    def fingerprint(self, kind: DeviceKind | None) -> str:
        """A job that waits for a GPU is kept apart from one that need not."""
        return f"{self.device}:{fingerprint(self.checkpoint, self.dataset_sha256, self.settings, kind)}"

    def job(self, session: Session, kind: DeviceKind | None) -> JobRow | None:
        """The one for this order that is bound to `kind`."""
        return session.scalar(of_project(JobRow, self.project, fingerprint=self.fingerprint(kind)))


class Queue:
    def __init__(
        self, settings: ServerSettings, wakeups: Wakeups, endings: Endings, on_end: Callable[[Session, str], None]
    ) -> None:
        """`on_end` is called within the transaction that ends a job, with each study that has the job."""
        self._settings, self._wakeups, self._endings, self._on_end = settings, wakeups, endings, on_end

    def enqueue(
        self,
        session: Session,
        order: Order,
        purpose: Purpose,
        kind: DeviceKind | None = None,
        *,
        was_admitted: bool = False,
    ) -> JobRow:
        """A new job, or the one that an identical order made, on `kind` of device if that is given.

        Later steps of accepted work `was_admitted`.
        """
        checkpoint = checkpoint_row(session, order.project, order.checkpoint)
        checkpoint.used = now()
        found = (order.job(session, each) for each in (*([kind] if kind else get_args(DeviceKind)), None))
        job = next(filter(None, found), None)
        if job is None:
            if not was_admitted:
                self.require_modest(order.settings)
                self._require_room(session, order.project)
            job = JobRow(
                project=order.project,
                kind="measure" if isinstance(order.settings, Settings) else "landscape",
                settings=order.settings.model_dump(),
                checkpoint=order.checkpoint,
                checkpoint_name=checkpoint.name,
                dataset=order.dataset,
                dataset_sha256=order.dataset_sha256,
                device=order.device,
                by_admin=checkpoint.by_admin,
                submitted_directly=False,
                priority=purpose,
            )
            session.add(job)
            session.flush()
            self.requeue(session, job)
        if kind and job.device_kind is None:
            bind(session, job, kind)
        job.priority, job.by_admin = min(job.priority, int(purpose)), checkpoint.by_admin
        job.submitted_directly |= purpose is Purpose.JOB
        return job

    def requeue(self, session: Session, job: JobRow) -> None:
        job.status, job.holder, job.lease_ends, job.progress = "queued", None, None, None
        loosen(session, job)
        event.listen(session, "after_commit", lambda _: self._wakeups.send(job.device))
        log.info("Job queued", extra={"job": job.id, "project": job.project})

    def end(self, session: Session, job: JobRow, status: Status, error: ProblemDetails | None = None) -> None:
        job.status, job.finished, job.lease_ends = status, now(), None
        job.error = error.model_dump() if error else None
        if status == "succeeded":
            job.progress = {"stage": "done", "fraction": 1, "seconds_left": 0}
        else:
            job.fingerprint = None
        studies = {*session.scalars(select(StudyJobRow.study).filter_by(job=job.id))}
        for study in studies:
            self._on_end(session, study)
        self.announce(session, job.id, *studies)
        log.info("Job %s", status, extra={"job": job.id, "attempt": job.attempt, "code": error and error.code})

    def announce(self, session: Session, *identifiers: str) -> None:
        event.listen(session, "after_commit", lambda _: self._endings.announce(*identifiers))

    def release(self, session: Session, job: JobRow) -> None:
        """A check or study no longer wants `job`. Cancel it, unless somebody else does."""
        if job.status in UNFINISHED and not job.submitted_directly and not is_wanted(session, job):
            self.end(session, job, "cancelled")
        elif job.status == "queued":
            loosen(session, job)

    def require_modest(self, settings: ResolvedSettings | ResolvedLandscapeSettings) -> None:
        work = int(settings.examples * likely_passes(settings))
        if work > self._settings.max_work:
            raise FlatnessError(
                "job_too_large",
                f"The job may take {work} gradient passes; the limit is {self._settings.max_work} (FLATNESS_MAX_WORK). "
                "Ask for fewer examples, sweeps or points.",
                413,
            )

    def _require_room(self, session: Session, project: str) -> None:
        queued = session.scalar(select(func.count()).select_from(JobRow).filter_by(status="queued", project=project))
        if (queued or 0) >= self._settings.max_queued_jobs:
            raise FlatnessError(
                "queue_full",
                f"The project's queue would pass {self._settings.max_queued_jobs} jobs (FLATNESS_MAX_QUEUED_JOBS). "
                "Wait, or cancel some.",
                429,
            )


def bind(session: Session, job: JobRow, kind: DeviceKind | None) -> None:
    """Keep `job` for one kind of device, or with None for any. It gets this engine's fingerprint, if that is free."""
    order = Order.of(job)
    is_free = order.job(session, kind) in (None, job)
    job.device_kind, job.fingerprint = kind, order.fingerprint(kind) if is_free else None


def loosen(session: Session, job: JobRow) -> None:
    """Bind a queued job no more than its request and its checks need."""
    needed = session.scalar(checks_of(job).with_only_columns(func.max(CheckRow.device_kind)))
    bind(session, job, "cuda" if job.device == "gpu" else needed)


def checks_of(job: JobRow) -> Select[CheckRow]:
    """Those that have not ended."""
    return select(CheckRow).where(CheckRow.id.in_(select(CheckJobRow.check_id).filter_by(job=job.id)))


def is_wanted(session: Session, job: JobRow, *, by_any_study: bool = False) -> bool:
    """By a check that has not ended, or by a study that is not cancelled."""
    studies = select(StudyJobRow.id).filter_by(job=job.id).join(StudyRow)
    return bool(
        session.scalar(checks_of(job))
        or session.scalar(studies if by_any_study else studies.where(~StudyRow.cancelled))
    )
