"""SQLite or PostgreSQL, behind the same two kinds of transaction."""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.util import CommandError
from sqlalchemy import create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError
from sqlalchemy.orm import Session

from flatness.errors import FlatnessError

WRITERS_LOCK = 0x666C6174


class Database:
    def __init__(self, url: str) -> None:
        try:
            address = make_url(url)
        except (ArgumentError, ValueError):
            address = make_url("unknown://")
        self._is_sqlite = address.drivername == "sqlite"
        if self._is_sqlite:
            self.engine = create_engine(address, connect_args={"timeout": 30, "isolation_level": None}, max_overflow=-1)
            event.listen(self.engine, "connect", _configure_sqlite)
        elif address.drivername.startswith("postgres"):
            address, timeout = address.set(drivername="postgresql+psycopg"), {"connect_timeout": 3}
            self.engine = create_engine(
                address, connect_args=timeout, pool_pre_ping=True, pool_size=10, max_overflow=10
            )
        else:
            raise FlatnessError(
                "invalid_setting", "The database must be postgresql://USER@HOST/NAME or sqlite:///FILE."
            )
        # SQLite makes waiting writers sleep and try again; a lock lets them queue.
        self._turn: AbstractContextManager[Any] = threading.Lock() if self._is_sqlite else nullcontext()

    @contextmanager
    def read(self, *, snapshot: bool = False) -> Iterator[Session]:
        with Session(self.engine, expire_on_commit=False) as session:
            if snapshot:
                session.execute(text("BEGIN" if self._is_sqlite else "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ"))
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """Writers take turns, across all servers. Each holds its turn for milliseconds, and none has a race to mind."""
        begin = "BEGIN IMMEDIATE" if self._is_sqlite else f"SELECT pg_advisory_xact_lock({WRITERS_LOCK})"
        with self._turn, Session(self.engine, expire_on_commit=False) as session, session.begin():
            session.execute(text(begin))
            yield session

    def revision(self) -> str | None:
        with self.engine.connect() as connection:
            return MigrationContext.configure(connection).get_current_revision()

    def migrate(self, revision: str = "head") -> None:
        config = Config()
        config.set_main_option("script_location", str(Path(__file__).parent / "migrations").replace("%", "%%"))
        with self.write() as session:
            config.attributes["connection"] = session.connection()
            try:
                command.upgrade(config, revision)
            except CommandError as error:
                detail = f"A later release wrote this database ({error}). Install that, or restore an earlier backup."
                raise FlatnessError("invalid_setting", detail) from error


def _configure_sqlite(connection: Any, _: object) -> None:
    for pragma in ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON"):
        connection.execute(f"PRAGMA {pragma}")
