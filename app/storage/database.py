"""SQLite or PostgreSQL, behind the same two kinds of transaction."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from sqlalchemy.orm import Session

from app.storage.tables import give_ids
from flatness.errors import FlatnessError
from flatness.service.urls import with_quoted_password

WRITERS_LOCK = 0x666C6174
TURN_SECONDS = 20  # that a writer waits for its turn
FROZEN_SECONDS = 5  # of silence, after which PostgreSQL takes its turn from a writer


class _Writing(Session):
    pass


event.listen(_Writing, "before_flush", give_ids)


class Database:
    def __init__(self, url: str) -> None:
        try:
            address = make_url(with_quoted_password(url))
        except (ArgumentError, ValueError):
            address = make_url("unknown://")
        self._is_sqlite = address.drivername == "sqlite"
        if self._is_sqlite:
            self.engine = create_engine(address, connect_args={"timeout": 30, "isolation_level": None}, max_overflow=-1)
            event.listen(self.engine, "connect", _configure_sqlite)
        elif address.drivername.startswith("postgres"):
            address, timeout = address.set(drivername="postgresql+psycopg"), {"connect_timeout": 3}
            self.engine = create_engine(
                address, connect_args=timeout, pool_pre_ping=True, pool_size=10, max_overflow=30
            )
        else:
            raise FlatnessError(
                "invalid_setting", "The database must be postgresql://USER@HOST/NAME or sqlite:///FILE."
            )
        # Waiting writers queue here: SQLite would make them sleep and try again, and each would hold a connection.
        self._turn = threading.Lock()

    @contextmanager
    def read(self, *, snapshot: bool = False) -> Iterator[Session]:
        with Session(self.engine, expire_on_commit=False) as session:
            if snapshot:
                session.execute(text("BEGIN" if self._is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
            yield session

    @contextmanager
    def write(self, *, is_long: bool = False) -> Iterator[Session]:
        """Writers take turns, across all servers. Each holds its turn for milliseconds, and none has a race to mind."""
        waited, silent = (0, 0) if is_long else (TURN_SECONDS, FROZEN_SECONDS)
        in_turn = (
            f"SELECT set_config('lock_timeout', '{waited}s', true), "
            f"set_config('idle_in_transaction_session_timeout', '{silent}s', true), "
            f"pg_advisory_xact_lock({WRITERS_LOCK})"
        )
        if not self._turn.acquire(timeout=TURN_SECONDS):
            raise PoolTimeout("Another writer has had its turn for too long.")
        try:
            with _Writing(self.engine, expire_on_commit=False) as session, session.begin():
                session.execute(text("BEGIN IMMEDIATE" if self._is_sqlite else in_turn))
                yield session
        finally:
            self._turn.release()

    def close(self) -> None:
        self.engine.dispose()

    def revision(self) -> str | None:
        with self.engine.connect() as connection:
            return MigrationContext.configure(connection).get_current_revision()

    def migrate(self, revision: str = "head") -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        with self.write(is_long=True) as session:
            config.attributes["connection"] = session.connection()
            try:
                command.upgrade(config, revision)
            except CommandError as error:
                detail = f"A later release wrote this database ({error}). Install that, or restore an earlier backup."
                raise FlatnessError("invalid_setting", detail) from error


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
