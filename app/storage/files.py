"""Files by the hash of their content.

A file is kept or removed only inside a write transaction, with the row that refers to it, so the two cannot race.
"""

import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from sqlalchemy import select, union
from sqlalchemy.orm import Session

from app.storage.tables import CheckpointRow, CheckRow, DatasetRow, JobRow, StudyRow
from flatness.schema.service import UNFINISHED

ABANDONED_SECONDS = 24 * 3600


class Files:
    def __init__(self, data_dir: Path, reserve_bytes: int) -> None:
        self._kept, self._incoming, self._reserve = data_dir / "files", data_dir / "incoming", reserve_bytes
        data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        for folder in (self._kept, self._incoming):
            folder.mkdir(exist_ok=True, mode=0o700)

    def path(self, sha256: str) -> Path:
        return self._kept / sha256

    def has_room(self, size: int = 0) -> bool:
        """The reserve keeps the database writable when uploads have filled the rest."""
        return shutil.disk_usage(self._kept).free - size >= self._reserve

    @contextmanager
    def workspace(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self._incoming) as folder:
            yield Path(folder).absolute()

    def keep(self, file: Path, sha256: str) -> None:
        """`file` is in a workspace, and has been `synced`."""
        file.replace(self.path(sha256))
        synced(self._kept)

    def remove_unused(self, session: Session) -> int:
        """Returns the bytes freed. Call it in a transaction of its own, after that which deleted the rows."""
        needed = needed_files(session)
        unused = [file for file in self._kept.iterdir() if file.name not in needed]
        freed = sum(file.stat().st_size for file in unused)
        for file in unused:
            file.unlink()
        for folder in self._incoming.iterdir():
            with suppress(FileNotFoundError):  # its upload has just ended
                if folder.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                    shutil.rmtree(folder)
        return freed


def needed_files(session: Session) -> set[str]:
    """A dataset that has been replaced or deleted stays for the work that was accepted on it."""
    listed = union(
        select(CheckpointRow.sha256),
        select(DatasetRow.sha256),
        select(JobRow.dataset_sha256).where(JobRow.status.in_(UNFINISHED)),
        select(CheckRow.dataset_sha256).where(CheckRow.status.in_(UNFINISHED)),
    )
    plans = session.scalars(select(StudyRow.parts).where(StudyRow.open))
    return {part["dataset_sha256"] for parts in plans for part in parts.values()} | {*session.scalars(listed)}


def synced(path: Path) -> Path:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
    return path
