"""The files of jobs with `keep_points`: whether one will fit, where it is, and when it goes."""

from datetime import datetime
from pathlib import Path

from sqlalchemy import select
from sqlalchemy.orm import Session, defer

from app.jobs.queue import Order
from app.storage.database import Database
from app.storage.files import Files
from app.storage.queries import find, no_result, of_project
from app.storage.tables import CheckpointRow, JobRow
from flatness.errors import FlatnessError, disk_full
from flatness.inputs.points import likely_bytes
from flatness.schema.settings import ResolvedSettings

KEPT = select(JobRow).filter_by(status="succeeded").where(JobRow.points_sha256.is_not(None))
KEPT = KEPT.options(defer(JobRow.result))
SUBMIT = "Submit the job again with `keep_points` (--points)."


class Points:
    def __init__(self, database: Database, files: Files, limit: int) -> None:
        self._database, self._files, self._limit = database, files, limit

    def admit(self, session: Session, order: Order, image_shape: tuple[int, ...]) -> None:
        """Before `order` is queued. A job that has lost its file then no longer stands in for it."""
        assert isinstance(order.settings, ResolvedSettings)
        checkpoint = session.scalar(of_project(CheckpointRow, order.project, sha256=order.checkpoint))
        size = likely_bytes(order.settings, image_shape, checkpoint.size if checkpoint else 0)
        if size > self._limit:
            raise FlatnessError(
                "job_too_large",
                f"With `keep_points` the job's file may take {size} bytes; the limit is {self._limit} "
                "(FLATNESS_MAX_UPLOAD_BYTES). Ask for fewer examples, or leave out `worst_flatness`.",
                413,
            )
        if not self._files.has_room(size):
            raise disk_full()
        for job in session.scalars(KEPT.filter_by(project=order.project, checkpoint=order.checkpoint)).all():
            if not self._files.has(str(job.points_sha256)):
                job.drop_points()
        session.flush()

    def path(self, project: str, identifier: str) -> Path:
        with self._database.read() as session:
            job = find(session, JobRow, project, identifier)
        if not job.keep_points:
            advice = SUBMIT if job.kind == "measure" else "Only a measurement takes `keep_points`."
            raise FlatnessError("no_points", f"The job kept no points. {advice}", 404)
        if job.status != "succeeded":
            raise no_result(f"The job is {job.status}")
        if not (job.points_sha256 and self._files.is_whole(job.points_sha256)):
            raise FlatnessError("no_points", f"The job's points were cleaned up, lost or damaged. {SUBMIT}", 410)
        return self._files.path(job.points_sha256)

    def clean_up(self, made_before: datetime, *, dry_run: bool) -> list[int]:
        """In every project. Returns their sizes, and leaves their files to the next sweep. Results stay."""
        with self._database.write() as session:
            jobs = session.scalars(KEPT.where(JobRow.finished < made_before)).all()
            sizes = [job.points_bytes or 0 for job in jobs]
            for job in () if dry_run else jobs:
                job.drop_points()
        return sizes
