"""A backup is a data folder of its own, with an SQLite database, whatever database it was taken from."""

import shutil
import tempfile
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, MetaData, TableClause, column, func, insert, select
from sqlalchemy.orm import Session
from sqlalchemy.types import TypeEngine

from app.storage.database import Database
from app.storage.files import Files, needed_files, synced
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256
from flatness.locations import replacing
from flatness.service.settings import ServerSettings

DATABASE = "flatness.sqlite"


def back_up(settings: ServerSettings, folder: Path) -> None:
    """The server may be running, even an earlier release. The folder gets its name only once the backup is whole."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FlatnessError("target_not_empty", f"{folder} is not an empty folder. Give a new one.")
    if not (settings.data_dir / "files").is_dir():
        raise FlatnessError("invalid_setting", f"{settings.data_dir} is not a server's data folder. Give --data-dir.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
        draft = Path(parent, "backup")
        _copy(settings.database_url, settings.data_dir, f"sqlite:///{draft / DATABASE}", draft)
        draft.replace(folder)


def restore(settings: ServerSettings, folder: Path) -> None:
    if not (folder / DATABASE).is_file():
        raise FlatnessError("damaged_backup", f"{folder} is not a backup: it has no {DATABASE}.")
    with tempfile.TemporaryDirectory() as scratch:
        # An older backup is migrated, so work on a copy.
        for file in folder.glob(f"{DATABASE}*"):
            shutil.copyfile(file, Path(scratch, file.name))
        copy = Database(url := f"sqlite:///{scratch}/{DATABASE}")
        copy.migrate()
        copy.engine.dispose()
        _copy(url, folder, settings.database_url, settings.data_dir)


def _copy(source_url: str, source_folder: Path, target_url: str, target_folder: Path) -> None:
    files, source, target = Files(target_folder, 0), Database(source_url), Database(target_url)
    try:
        if (revision := source.revision()) is None:
            raise FlatnessError("invalid_setting", "No server has used this database. Give --database.")
        target.migrate(revision)
        with source.read(snapshot=True) as reading, target.write() as writing:
            tables = _tables_in(reading)
            if any(writing.scalar(select(func.count()).select_from(table)) for table in tables):
                raise FlatnessError("target_not_empty", "The database already holds data. Restore into a new one.")
            for table in tables:
                for rows in reading.execute(select(table).execution_options(yield_per=200)).mappings().partitions():
                    writing.execute(insert(table), [dict(row) for row in rows])
            for sha256 in needed_files(reading):
                _copy_file(source_folder / "files" / sha256, files.path(sha256))
            if (source_folder / "token").exists() and not (target_folder / "token").exists():
                shutil.copy(source_folder / "token", target_folder)
    finally:
        source.engine.dispose()
        target.engine.dispose()


def _tables_in(session: Session) -> list[TableClause]:
    """As this database has them, since an earlier release may have written it."""
    found = MetaData()
    found.reflect(session.connection(), only=lambda name, _: name != "alembic_version")

    def portable(kind: TypeEngine[Any]) -> TypeEngine[Any]:
        return JSON(none_as_null=True) if isinstance(kind, JSON) else kind.as_generic()

    return [TableClause(each.name, *(column(c.name, portable(c.type)) for c in each.c)) for each in found.sorted_tables]


def _copy_file(source: Path, target: Path) -> None:
    with replacing(target) as draft:
        if not source.exists() or file_sha256(synced(shutil.copyfile(source, draft))) != source.name:
            raise FlatnessError("damaged_backup", f"{source} is missing or damaged. If it was just deleted, try again.")
