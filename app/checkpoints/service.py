"""A project's checkpoints. The server looks at an upload's archive, and never loads it."""

from collections.abc import Collection, Sequence
from datetime import datetime

from sqlalchemy import Select, select, update
from sqlalchemy.orm import Session

from app.access.tokens import Caller
from app.http.lanes import Lane
from app.http.uploads import Upload
from app.storage.database import Database
from app.storage.files import Files, synced
from app.storage.queries import Paging, in_use, of_project, page_of
from app.storage.tables import BaselineRow, CheckpointRow, CheckRow, JobRow, now
from flatness.errors import FlatnessError
from flatness.inputs.checkpoints import checkpoint_format
from flatness.schema.service import UNFINISHED, Checkpoint, Page


class Checkpoints:
    def __init__(self, database: Database, files: Files) -> None:
        self._database, self._files, self.lane = database, files, Lane(4)

    def add(self, upload: Upload, name: str | None, caller: Caller) -> Checkpoint:
        kind, size = checkpoint_format(upload.path), synced(upload.path).stat().st_size
        name = "".join(filter(str.isprintable, name or upload.filename or ""))[:200]
        with self._database.write() as session:
            row = session.scalar(of_project(CheckpointRow, caller.project, sha256=upload.sha256))
            if row is None:
                row = CheckpointRow(
                    project=caller.project, sha256=upload.sha256, size=size, format=kind, by_admin=False
                )
                session.add(row)
            row.name, row.used = name or row.name or upload.sha256[:12], now()
            row.by_admin |= caller.role == "admin"
            unfinished = update(JobRow).where(JobRow.status.in_(UNFINISHED))
            session.execute(
                unfinished.filter_by(project=row.project, checkpoint=row.sha256).values(by_admin=row.by_admin)
            )
            self._files.keep(session, upload.path, upload.sha256)
        return self._shown(row)

    def get(self, caller: Caller, sha256: str) -> Checkpoint:
        with self._database.read() as session:
            return self._shown(checkpoint_row(session, caller.project, sha256), to_an_admin=caller.role == "admin")

    def among(self, project: str, hashes: Collection[str]) -> dict[str, Checkpoint]:
        with self._database.read() as session:
            rows = session.scalars(of_project(CheckpointRow, project).where(CheckpointRow.sha256.in_([*hashes])))
            return {row.sha256: self._shown(row) for row in rows}

    def list(self, project: str, paging: Paging) -> Page[Checkpoint]:
        with self._database.read() as session:
            return page_of(session, of_project(CheckpointRow, project), paging, self._shown)

    def delete(self, project: str, sha256: str) -> None:
        with self._database.write() as session:
            row = checkpoint_row(session, project, sha256)
            if not _unneeded(session, select(CheckpointRow).filter_by(id=row.id)):
                raise in_use("A baseline, or a job or check that has not ended, needs this checkpoint.")
            session.delete(row)
        self._files.sweep(self._database)

    def clean_up(self, unused_since: datetime, *, dry_run: bool) -> Sequence[int]:
        """In every project. Returns their sizes, and leaves their files to the next sweep. Results stay."""
        with self._database.write() as session:
            rows = _unneeded(session, select(CheckpointRow).where(CheckpointRow.used < unused_since))
            for row in () if dry_run else rows:
                session.delete(row)
        return [row.size for row in rows]

    def _shown(self, row: CheckpointRow, *, to_an_admin: bool = False) -> Checkpoint:
        fields = {name: getattr(row, name) for name in ("name", "size", "format", "created")}
        needs_upload = not self._files.has(row.sha256) or (to_an_admin and not row.by_admin)
        return Checkpoint(id=row.sha256, needs_upload=needs_upload, **fields)


def checkpoint_row(session: Session, project: str, sha256: str) -> CheckpointRow:
    return checkpoint_rows(session, project, {sha256})[sha256]


def checkpoint_rows(session: Session, project: str, hashes: set[str]) -> dict[str, CheckpointRow]:
    found = session.scalars(of_project(CheckpointRow, project).where(CheckpointRow.sha256.in_(hashes)))
    rows = {row.sha256: row for row in found}
    for sha256 in sorted(hashes - rows.keys()):
        raise FlatnessError(
            "unknown_checkpoint",
            f"This project has no checkpoint {sha256[:64]!r}. Upload it with POST /v1/checkpoints, and use its `id`.",
            404,
        )
    return rows


def _unneeded(session: Session, which: Select[CheckpointRow]) -> list[CheckpointRow]:
    checking = select(CheckRow.project).where(CheckRow.status.in_(UNFINISHED))
    singles = (
        select(JobRow.project, JobRow.checkpoint).where(JobRow.status.in_(UNFINISHED)),
        checking.add_columns(CheckRow.checkpoint),
    )
    lists = select(BaselineRow.project, BaselineRow.runs), checking.add_columns(CheckRow.baseline_runs)
    needed = {(project, sha256) for each in singles for project, sha256 in session.execute(each)}
    needed |= {
        (project, run["checkpoint"]) for each in lists for project, runs in session.execute(each) for run in runs
    }
    return [row for row in session.scalars(which) if (row.project, row.sha256) not in needed]
