"""A backup is a data folder of its own, with an SQLite database, whatever database it was taken from."""

import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, MetaData, TableClause, column, func, insert, select
from sqlalchemy.orm import Session
from sqlalchemy.types import TypeEngine

from app.storage.database import Database
from app.storage.files import Files, synced, uploads
from app.storage.pairing import MARK, pair, require_pair
from app.storage.tables import PairingRow
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256
from flatness.locations import replacing
from flatness.service.folders import owned_folder, remove_ownerless
from flatness.service.settings import ServerSettings

DATABASE = "flatness.sqlite"
MISSING = "missing.txt"  # the hashes of files that the server itself had lost
DRAFTS = ".flatness-backup-"
COUNTED = ("checkpoints", "datasets", "jobs", "checks", "baselines", "studies", "tokens")


def back_up(settings: ServerSettings, folder: Path) -> str:
    """Returns what it holds. The server may be running, even an earlier release. Only a whole backup gets the name."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FlatnessError("target_not_empty", f"{folder} is not an empty folder. Give a new one.")
    if not (settings.data_dir / "files").is_dir():
        raise FlatnessError("invalid_setting", f"{settings.data_dir} is not a server's data folder. Give --data-dir.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    remove_ownerless(folder.parent, DRAFTS)
    files = Files(settings.data_dir)
    with owned_folder(folder.parent, DRAFTS) as parent, files.held_still():
        (draft := Files(parent / "backup")).prepare()
        with closing(Database(settings.database_url)) as source, closing(_database_in(draft.data_dir)) as target:
            with source.read() as session:
                require_pair(session, files)
            contents, missing = _copy(source, files, target, draft)
        for name in missing:  # so that a client sends it again
            with suppress(OSError):
                files.drop_if_damaged(name)
        if missing:
            (draft.data_dir / MISSING).write_text("\n".join(sorted(missing)))
        draft.data_dir.replace(folder)
    if missing:
        raise FlatnessError(
            "file_missing",
            f"The backup is written, with {contents}. But the server has lost {len(missing)} files, which "
            f"{folder / MISSING} lists. Upload them again, or delete the jobs whose points they were.",
        )
    return contents


def restore(settings: ServerSettings, folder: Path) -> str:
    if not (folder / DATABASE).is_file():
        raise FlatnessError("damaged_backup", f"{folder} is not a backup: it has no {DATABASE}.")
    (files := Files(settings.data_dir)).prepare()
    lost_before = {*(folder / MISSING).read_text().split()} if (folder / MISSING).exists() else set()
    with tempfile.TemporaryDirectory() as scratch:
        # An older backup is migrated, so work on a copy.
        for file in folder.glob(f"{DATABASE}*"):
            shutil.copyfile(file, Path(scratch, file.name))
        with closing(_database_in(Path(scratch))) as source, closing(Database(settings.database_url)) as target:
            source.migrate()
            with target.read() as session:
                if any(session.scalar(select(func.count()).select_from(table)) for table in _tables_in(session)):
                    raise FlatnessError("target_not_empty", "The database already holds data. Restore into a new one.")
                if (files.data_dir / MARK).exists():
                    require_pair(session, files)
            contents, _ = _copy(source, Files(folder), target, files, may_lack=lost_before)
            pair(target, files, adopts=True)
    return contents


def _database_in(folder: Path) -> Database:
    return Database(f"sqlite:///{folder / DATABASE}")


def _copy(
    source: Database, files: Files, target: Database, copies: Files, may_lack: set[str] | None = None
) -> tuple[str, set[str]]:
    """What was copied, in words, and the files that were missing or damaged."""
    if (revision := source.revision()) is None:
        raise FlatnessError("invalid_setting", "No server has used this database. Give --database.")
    target.migrate(revision)
    with source.read(snapshot=True) as reading, target.write(is_long=True) as writing:
        tables, counts = _tables_in(reading), dict.fromkeys(COUNTED, 0)
        for table in tables:
            for rows in reading.execute(select(table).execution_options(yield_per=200)).mappings().partitions():
                writing.execute(insert(table), [dict(row) for row in rows])
                counts[table.name] = counts.get(table.name, 0) + len(rows)
        copied = {name for name in files.names() if _copy_file(files.path(name), copies.path(name))}
        missing = uploads(reading) - copied
        if may_lack is not None and (damaged := missing - may_lack):
            raise FlatnessError(
                "damaged_backup", f"{files.path(min(damaged))} is missing or damaged. Use another backup."
            )
        if (files.data_dir / "token").exists() and not (copies.data_dir / "token").exists():
            shutil.copy(files.data_dir / "token", copies.data_dir)
    size = sum(copies.path(name).stat().st_size for name in copied)
    listed = ", ".join(f"{counts[name]} {'moves of ' * (name == 'baselines')}{name}" for name in COUNTED)
    return f"{listed}, and {len(copied)} files of {size / 1e6:.1f} MB", missing


def _tables_in(session: Session) -> list[TableClause]:
    """As this database has them, since an earlier release may have written it. A copy is not the folder's pair."""
    found, own = MetaData(), ("alembic_version", PairingRow.__tablename__)
    found.reflect(session.connection())

    def portable(kind: TypeEngine[Any]) -> TypeEngine[Any]:
        return JSON(none_as_null=True) if isinstance(kind, JSON) else kind.as_generic()

    tables = (table for table in found.sorted_tables if table.name not in own)
    return [TableClause(table.name, *(column(each.name, portable(each.type)) for each in table.c)) for table in tables]


def _copy_file(source: Path, target: Path) -> bool:
    with suppress(FileNotFoundError), replacing(target) as draft:
        if file_sha256(synced(shutil.copyfile(source, draft))) == source.name:
            return True
        draft.unlink()
    return False
