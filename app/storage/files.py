"""Files by the hash of their content.

A file is kept or removed only inside a write transaction, with the row that refers to it, so the two cannot race.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from sqlalchemy import Select, delete, inspect, select, true, union
from sqlalchemy.orm import Session

from app.storage.database import Database
from app.storage.tables import CheckpointRow, CheckRow, DatasetRow, FileRow, JobRow, Owned, StudyRow
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256
from flatness.schema.service import ALL_PROJECTS, UNFINISHED
from flatness.service.folders import locked, owned_folder, remove_ownerless

BALLAST_BYTES = 4 * 2**20


class Files:
    def __init__(self, data_dir: Path, reserve_bytes: int = 0) -> None:
        self.data_dir, self._reserve = data_dir, reserve_bytes
        self._kept, self._incoming, self._ballast = (data_dir / name for name in ("files", "incoming", "ballast"))
        self._lock = data_dir / "files.lock"

    def prepare(self) -> None:
        try:
            for folder in (self.data_dir, self._kept, self._incoming):
                folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                if not os.access(folder, os.W_OK):
                    raise PermissionError(0, "It is read-only")
            self.make_room()
            self._lock.touch(0o600)
        except OSError as error:
            raise FlatnessError(
                "unusable_path",
                f"The server cannot write to its data folder, {self.data_dir} ({error.strerror}). Give its user the "
                "right to, or choose another --data-dir.",
            ) from None

    def path(self, sha256: str) -> Path:
        return self._kept / sha256

    def has(self, sha256: str) -> bool:
        return self.path(sha256).exists()

    def names(self) -> set[str]:
        return {file.name for file in self._kept.glob("[0-9a-f]*")}

    def has_room(self, size: int = 0) -> bool:
        """The reserve keeps the database writable when uploads have filled the rest."""
        return self._free() - size >= self._reserve

    def make_room(self) -> None:
        """Where something else has filled the disk, give up the ballast, as the database needs room even to delete."""
        if self._free() < BALLAST_BYTES:
            self._ballast.unlink(missing_ok=True)

    def workspace(self) -> AbstractContextManager[Path]:
        return owned_folder(self._incoming)

    def keep(self, session: Session, file: Path, sha256: str) -> None:
        """`file` is in a workspace, and has been `synced`."""
        session.merge(FileRow(id=sha256))
        file.replace(self.path(sha256))
        synced(self._kept)

    def drop_if_damaged(self, sha256: str) -> bool:
        """It then counts as missing, so that the next upload replaces it."""
        with suppress(FileNotFoundError, FlatnessError):
            path = self.path(sha256)
            before = path.stat().st_ino
            if file_sha256(path) == sha256 or path.stat().st_ino != before:
                return False
            path.unlink()
        return True

    def is_whole(self, sha256: str) -> bool:
        """For a file whose receiver does not check its hash. This does, once for each state of it."""
        with suppress(FileNotFoundError):
            return _is_whole(self, sha256, self.path(sha256).stat().st_mtime_ns)
        return False

    @contextmanager
    def held_still(self) -> Iterator[None]:
        """No file is removed meanwhile. A folder that cannot be written to has no server that would."""
        with ExitStack() as stack:
            with suppress(OSError):
                stack.enter_context(locked(self._lock, shared=True))
            yield

    def sweep(self, database: Database) -> int:
        """Remove what nothing needs, and return the bytes that this frees. During a backup, leave it for later."""
        remove_ownerless(self._incoming)
        freed = 0
        with database.read() as session:
            is_due = bool(_unused(session))
        with suppress(BlockingIOError):
            freed = self._remove_unused(database) if is_due else 0
        if not self._ballast.exists() and self._free() > 4 * BALLAST_BYTES:
            self._ballast.write_bytes(os.urandom(BALLAST_BYTES))  # some file systems compress
        return freed

    def _remove_unused(self, database: Database) -> int:
        with locked(self._lock, waits=False), self.workspace() as bin_:
            moved = []
            try:
                with database.write() as session:
                    for name in _unused(session):
                        session.execute(delete(FileRow).filter_by(id=name))
                        with suppress(FileNotFoundError):
                            moved.append(self.path(name).rename(bin_ / name))
            except BaseException:  # a server that was frozen has lost its turn, and another may need these by now
                for file in moved:
                    file.replace(self.path(file.name))
                raise
            return sum(file.stat().st_size for file in moved)

    def _free(self) -> int:
        return shutil.disk_usage(self._kept).free


@lru_cache(1000)
def _is_whole(files: Files, sha256: str, changed: int) -> bool:
    return not files.drop_if_damaged(sha256)


def _unused(session: Session) -> set[str]:
    return {*session.scalars(select(FileRow.id))} - needed_files(session)


def needed_files(session: Session, project: str = ALL_PROJECTS) -> set[str]:
    """A dataset that has been replaced or deleted stays for the work that was accepted on it."""

    def of(table: type[Owned], column: Any, *conditions: Any) -> Select[Any]:
        return select(column).where(true() if project == ALL_PROJECTS else table.project == project, *conditions)

    listed = union(
        of(CheckpointRow, CheckpointRow.sha256),
        of(DatasetRow, DatasetRow.sha256),
        of(JobRow, JobRow.dataset_sha256, JobRow.status.in_(UNFINISHED)),
        of(JobRow, JobRow.points_sha256, JobRow.points_sha256.is_not(None)),
        of(CheckRow, CheckRow.dataset_sha256, CheckRow.status.in_(UNFINISHED)),
    )
    plans = session.scalars(of(StudyRow, StudyRow.parts, StudyRow.open | StudyRow.awaits_contenders))
    return {part["dataset_sha256"] for parts in plans for part in parts.values()} | {*session.scalars(listed)}


def uploads(session: Session) -> set[str]:
    """The files of checkpoints, datasets and jobs' points, in a database of any release."""
    listed: list[Select[Any]] = [select(CheckpointRow.sha256), select(DatasetRow.sha256)]
    if any(each["name"] == "points_sha256" for each in inspect(session.connection()).get_columns("jobs")):
        listed.append(select(JobRow.points_sha256).where(JobRow.points_sha256.is_not(None)))
    return {*session.scalars(union(*listed))}


def file_missing(what: str) -> FlatnessError:
    return FlatnessError("file_missing", f"{what} is gone from the server's data folder. Upload it again.", 410)


def synced(path: Path) -> Path:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return path
