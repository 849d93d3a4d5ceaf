"""A data folder and its database know each other. With another, a server would seem to have lost everything."""

from sqlalchemy import inspect, select
from sqlalchemy.orm import Session

from app.storage.database import Database
from app.storage.files import Files, synced, uploads
from app.storage.tables import JobRow, PairingRow
from flatness.errors import FlatnessError
from flatness.locations import replacing

MARK = "pairing"  # the file that holds the id


def require_pair(session: Session, files: Files, *, adopts: bool = False) -> None:
    """It changes nothing, and the database may be new or of any release."""
    tables, mark, present = inspect(session.connection()), files.data_dir / MARK, files.names()
    stored = uploads(session) if tables.has_table(JobRow.__tablename__) else set()
    known = stored | {*session.scalars(select(JobRow.dataset_sha256).distinct())} if stored else stored
    theirs = session.scalar(select(PairingRow.id)) if tables.has_table(PairingRow.__tablename__) else None
    ours = mark.read_text().strip() if mark.exists() else None
    # Unmarked, they are new, a backup, or from a release that did not pair them.
    go_together = not (present or stored) or (not theirs and 2 * len(present & known) > len(present))
    if adopts or (ours == theirs if ours else go_together):
        return
    if present or (ours and not stored):
        finding = f"The data folder {files.data_dir} belongs to another database. Give the --database that it had"
    else:
        finding = f"This database keeps its files in another folder than {files.data_dir}. Give that --data-dir"
    by_force = "If these two are meant to go together, run `flatness serve --adopt` once: it removes no file."
    raise FlatnessError("folder_mismatch", f"{finding}. {by_force}")


def pair(database: Database, files: Files, *, adopts: bool = False) -> None:
    """Migrate the database, if it is this folder's or `adopts` it, and mark both."""
    with database.write(is_long=True) as session:
        require_pair(session, files, adopts=adopts)
    database.migrate()
    with database.write() as session:
        require_pair(session, files, adopts=adopts)
        if (row := session.scalar(select(PairingRow))) is None:
            session.add(row := PairingRow())
            session.flush()
        if adopts or not (files.data_dir / MARK).exists():
            with replacing(files.data_dir / MARK) as draft:
                draft.write_text(row.id)
                synced(draft)
