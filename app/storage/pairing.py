"""A data folder and its database know each other. With another database, every file in it would seem unused."""

from sqlalchemy import inspect, select
from sqlalchemy.orm import Session

from app.storage.database import Database
from app.storage.files import Files, synced, uploads
from app.storage.tables import CheckpointRow, PairingRow
from flatness.errors import FlatnessError
from flatness.locations import replacing

MARK = "pairing"  # the file that holds the id


def require_pair(session: Session, files: Files) -> None:
    """It changes nothing, and the database may be new or of any release."""
    tables, mark, present = inspect(session.connection()), files.data_dir / MARK, files.names()
    known = uploads(session) if tables.has_table(CheckpointRow.__tablename__) else set()
    theirs = session.scalar(select(PairingRow.id)) if tables.has_table(PairingRow.__tablename__) else None
    ours = mark.read_text().strip() if mark.exists() else None
    # Unmarked, both are new, a backup, or from a release that did not pair them.
    go_together = not theirs and (not present or present & known)
    if ours == theirs if ours else go_together or not (present or known):
        return
    if ours or present:
        finding = f"The data folder {files.data_dir} belongs to another database. Give the --database that it had"
    else:
        finding = f"This database keeps its files in another folder than {files.data_dir}. Give that --data-dir"
    by_force = f"write {theirs} into {mark}" if theirs else f"move {mark} and the folder `files` away"
    raise FlatnessError("folder_mismatch", f"{finding}. Nothing was changed. If that one is lost, {by_force}.")


def pair(database: Database, files: Files) -> None:
    """Migrate the database, if it is this folder's, and mark both."""
    with database.write(is_long=True) as session:
        require_pair(session, files)
    database.migrate()
    with database.write() as session:
        require_pair(session, files)
        if (row := session.scalar(select(PairingRow))) is None:
            session.add(row := PairingRow(strays=sorted(files.names() - uploads(session))))
            session.flush()
        if not (files.data_dir / MARK).exists():
            with replacing(files.data_dir / MARK) as draft:
                draft.write_text(row.id)
                synced(draft)
