"""The workers that are alive, and which jobs each of them may run."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any

from sqlalchemy import ColumnElement, and_, false, or_, select, true
from sqlalchemy.orm import Session

from app.storage.tables import JobRow, WorkerRow, now
from flatness.revision import engine_revision
from flatness.schema.leases import DeviceKind, kind_of
from flatness.schema.service import ALL_PROJECTS

SILENT_SECONDS = 20  # after which a worker counts as gone


def live_workers(session: Session) -> Sequence[WorkerRow]:
    alive = select(WorkerRow).where(WorkerRow.seen > now() - timedelta(seconds=SILENT_SECONDS))
    return session.scalars(alive.order_by(WorkerRow.name)).all()


def entrusted_to(project: str, confined: bool) -> ColumnElement[bool]:
    """The jobs that a worker of `project` may be given, as far as trust goes."""
    return and_(
        true() if project == ALL_PROJECTS else JobRow.project == project,
        true() if confined else JobRow.by_admin.is_(True),
    )


def served_on(workers: Sequence[WorkerRow], kind: DeviceKind) -> ColumnElement[bool]:
    """The jobs that one of `workers` could run, if they were bound to `kind`."""
    fit = {(w.project, w.confined) for w in workers if (kind_of(w.device), w.engine) == (kind, engine_revision())}
    return or_(false(), *(entrusted_to(*each) for each in fit))


def why_waiting(session: Session, job: Any, which: ColumnElement[bool]) -> str | None:
    """Why no live worker can take one of the queued jobs whose ids are in the column `job`, in the rows `which`."""
    queued = select(JobRow.project, JobRow.device_kind, JobRow.by_admin).filter_by(status="queued")
    for project, kind, by_admin in session.execute(queued.where(JobRow.id.in_(select(job).where(which))).distinct()):
        fit = [worker for worker in live_workers(session) if worker.project in (project, ALL_PROJECTS)]
        if not fit:
            return "No worker of this project is alive. Start one with `flatness worker`."
        if not (fit := [worker for worker in fit if worker.engine == engine_revision()]):
            return "Every live worker is of another release than the server. Upgrade them."
        if not (fit := [worker for worker in fit if kind in (None, kind_of(worker.device))]):
            return f"It needs a worker on a {'GPU' if kind == 'cuda' else 'CPU'}, and none is alive."
        if not (by_admin or any(worker.confined for worker in fit)):
            return "No live worker can confine a job, so an admin must upload this checkpoint."
    return None
