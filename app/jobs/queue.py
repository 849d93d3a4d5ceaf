"""Putting jobs into the queue and ending them, inside a caller's transaction."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from itertools import chain, product
from typing import Self, get_args

from sqlalchemy import Select, event, func, select, update
from sqlalchemy.orm import Session, defer

from app.checkpoints.service import checkpoint_rows
from app.http.waiting import Endings
from app.jobs.wakeups import Wakeups
from app.storage.files import Files, file_missing
from app.storage.queries import of_project
from app.storage.tables import CheckJobRow, CheckpointRow, CheckRow, JobRow, StudyJobRow, StudyRow, now
from flatness.decisions.fingerprint import fingerprint
from flatness.errors import FlatnessError, ProblemDetails
from flatness.presets import likely_passes
from flatness.schema.leases import DeviceKind
from flatness.schema.service import UNFINISHED, Status
from flatness.schema.settings import ResolvedLandscapeSettings, ResolvedSettings, Settings
from flatness.service.settings import ServerSettings

STUDIES_ROOM = 5  # times that of checks, and of single jobs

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
    keep_points: bool = False

    @classmethod
    def of(cls, job: JobRow) -> Self:
        """Settings that an earlier release stored get the defaults of the fields that they lack."""
        settings = (ResolvedSettings if job.kind == "measure" else ResolvedLandscapeSettings).parse(job.settings)
        return cls(job.project, job.checkpoint, job.dataset, job.dataset_sha256, settings, job.device, job.keep_points)

    def fingerprint(self, kind: DeviceKind | None) -> str:
        """A job that waits for a GPU, or keeps its points, is kept apart from one that does not."""
        asked = self.device + "+points" * self.keep_points
        return f"{asked}:{fingerprint(self.checkpoint, self.dataset_sha256, self.settings, kind)}"

    def new_job(self, checkpoint_name: str, purpose: Purpose, kind: DeviceKind | None) -> JobRow:
        kind = "cuda" if self.device == "gpu" else kind
        return JobRow(
            **vars(self) | {"settings": self.settings.model_dump()},
            kind="measure" if isinstance(self.settings, Settings) else "landscape",
            checkpoint_name=checkpoint_name,
            device_kind=kind,
            fingerprint=self.fingerprint(kind),
            submitted_directly=False,
            priority=int(purpose),
        )

    def job(self, session: Session, kind: DeviceKind | None) -> JobRow | None:
        """The one for this order that is bound to `kind`."""
        return session.scalar(of_project(JobRow, self.project, fingerprint=self.fingerprint(kind)))


class Queue:
    def __init__(self, settings: ServerSettings, wakeups: Wakeups, endings: Endings, files: Files) -> None:
        self._settings, self._wakeups, self._endings, self._files = settings, wakeups, endings, files

    def enqueue(
        self,
        session: Session,
        orders: Sequence[Order],
        purpose: Purpose,
        kind: DeviceKind | None = None,
        *,
        was_admitted: bool = False,
    ) -> list[JobRow]:
        """For each of one project's `orders`: a new job or an identical order's, on `kind` of device if that is given.

        Later steps of accepted work `was_admitted`.
        """
        if not orders:
            return []
        project, kinds = orders[0].project, (*([kind] if kind else get_args(DeviceKind)), None)
        checkpoints = checkpoint_rows(session, project, {order.checkpoint for order in orders})
        fitting = [[*map(order.fingerprint, kinds)] for order in orders]
        stored = of_project(JobRow, project).where(JobRow.fingerprint.in_({*chain(*fitting)}))
        known = {job.fingerprint: job for job in session.scalars(stored.options(defer(JobRow.result)))}
        jobs, new = [], []
        for order, fingerprints in zip(orders, fitting, strict=True):
            if (job := next((known[each] for each in fingerprints if each in known), None)) is None:
                if not was_admitted:
                    self._admit(order)
                new.append(job := order.new_job(checkpoints[order.checkpoint].name, purpose, kind))
                known[job.fingerprint] = job
            elif kind and job.device_kind is None:
                bind(session, job, kind)
            job.priority, job.by_admin = min(job.priority, int(purpose)), checkpoints[order.checkpoint].by_admin
            job.submitted_directly |= purpose is Purpose.JOB
            jobs.append(job)
        if new and not was_admitted:
            self._require_room(session, project, purpose, len(new))
        session.execute(
            update(CheckpointRow).where(CheckpointRow.id.in_(row.id for row in checkpoints.values())).values(used=now())
        )
        session.add_all(new)
        session.flush()
        self._queued(session, new)
        return jobs

    def requeue(self, session: Session, job: JobRow) -> None:
        job.status, job.holder, job.lease_ends, job.progress = "queued", None, None, None
        job.drop_points()
        loosen(session, job)
        self._queued(session, [job])

    def withdraw(self, session: Session, job: JobRow) -> None:
        """Cancel `job`. If it was somebody's own, the checks and studies that share it get another."""
        self.end(session, job, "cancelled")
        if job.submitted_directly and is_wanted(session, job):
            checks = session.scalars(checks_of(job)).all()
            purpose, kind = (Purpose.CHECK, checks[0].device_kind) if checks else (Purpose.STUDY, None)
            (other,) = self.enqueue(session, [Order.of(job)], purpose, kind, was_admitted=True)
            going_on = StudyJobRow.study.in_(select(StudyRow.id).where(~StudyRow.cancelled))
            session.execute(update(StudyJobRow).filter_by(job=job.id).where(going_on).values(job=other.id))
            session.execute(update(CheckJobRow).filter_by(job=job.id).values(job=other.id))
            for check, side in product(checks, ("candidate_job", "baseline_job")):
                setattr(check, side, other.id if getattr(check, side) == job.id else getattr(check, side))

    def end(self, session: Session, job: JobRow, status: Status, error: ProblemDetails | None = None) -> None:
        job.status, job.finished, job.lease_ends = status, now(), None
        job.error = error.model_dump() if error else None
        if status == "succeeded":
            job.progress = {"stage": "done", "fraction": 1, "seconds_left": 0}
        else:
            job.fingerprint = None
            job.drop_points()
        studies = {*session.scalars(select(StudyJobRow.study).filter_by(job=job.id))}
        self.announce(session, job.id, *studies)
        log.info("Job %s", status, extra={"job": job.id, "attempt": job.attempt, "code": error and error.code})

    def announce(self, session: Session, *identifiers: str) -> None:
        event.listen(session, "after_commit", lambda _: self._endings.announce(*identifiers))

    def release(self, session: Session, identifiers: Sequence[str] | Select[str]) -> None:
        """A check or study no longer wants these jobs. Cancel those that nobody else does."""
        unfinished = JobRow.id.in_(identifiers), JobRow.status.in_(UNFINISHED)
        by_studies = select(StudyJobRow.job).join(StudyRow).where(~StudyRow.cancelled, StudyJobRow.job == JobRow.id)
        by_checks = select(CheckJobRow.job).where(CheckJobRow.job == JobRow.id)
        unwanted = update(JobRow).where(
            *unfinished, ~JobRow.submitted_directly, ~by_studies.exists(), ~by_checks.exists()
        )
        ending = unwanted.values(status="cancelled", finished=now(), lease_ends=None, fingerprint=None)
        self.announce(
            session, *session.scalars(ending.returning(JobRow.id), execution_options={"synchronize_session": "fetch"})
        )
        bound = select(JobRow).where(*unfinished, JobRow.status == "queued", JobRow.device_kind.is_not(None))
        for job in session.scalars(bound).all():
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

    def _admit(self, order: Order) -> None:
        """Files are removed only in a write transaction, so what is there now stays."""
        self.require_modest(order.settings)
        if not self._files.has(order.checkpoint):
            raise file_missing(f"The checkpoint {order.checkpoint[:12]}")
        if not self._files.has(order.dataset_sha256):
            raise file_missing(f"The dataset '{order.dataset}' (a built-in one is fetched again once it is deleted)")

    def _require_room(self, session: Session, project: str, purpose: Purpose, more: int) -> None:
        """Each purpose has room of its own, so that a large study keeps no check out."""
        own = (
            select(func.count()).select_from(JobRow).filter_by(status="queued", project=project, priority=int(purpose))
        )
        room = self._settings.max_queued_jobs * (STUDIES_ROOM if purpose is Purpose.STUDY else 1)
        if (session.scalar(own) or 0) + more > room:
            raise FlatnessError(
                "queue_full",
                f"The project's queue would pass {room} such jobs (FLATNESS_MAX_QUEUED_JOBS). Wait, or cancel some.",
                429,
            )

    def _queued(self, session: Session, jobs: Sequence[JobRow]) -> None:
        """All ask for one kind of device."""

        def tell(_: Session) -> None:
            self._wakeups.send(jobs[0].device, len(jobs))
            for job in jobs:
                log.info("Job queued", extra={"job": job.id, "project": job.project})

        if jobs:
            event.listen(session, "after_commit", tell)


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
