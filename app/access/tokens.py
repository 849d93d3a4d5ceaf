"""Tokens: those in the server's settings, and those in the database, where only their hashes are."""

import hashlib
import os
import secrets
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

from sqlalchemy import delete, select

from app.storage.database import Database
from app.storage.queries import Paging, not_found, page_of
from app.storage.tables import SessionRow, TokenRow, now
from flatness.errors import FlatnessError
from flatness.schema.service import ALL_PROJECTS, NewToken, Page, Role, Token, TokenRequest
from flatness.service.settings import ServerSettings

SESSION_LENGTH = timedelta(days=14)


@dataclass(frozen=True)
class Caller:
    id: str
    role: Role
    project: str


ADMIN = Caller("admin", "admin", "default")
LOCAL_WORKER = Caller("worker", "worker", ALL_PROJECTS)


class Tokens:
    def __init__(self, database: Database, settings: ServerSettings) -> None:
        self._database = database
        self._secret = settings.token.get_secret_value() if settings.token else _kept_token(settings.data_dir / "token")
        self._configured = {_hash(self._secret): ADMIN}
        if settings.worker_token:
            self._configured.setdefault(_hash(settings.worker_token.get_secret_value()), LOCAL_WORKER)

    def configured(self, token: str) -> Caller | None:
        """Needs no database, so the event loop may call it."""
        return self._configured.get(_hash(token))

    def caller(self, token: str) -> Caller | None:
        return self.configured(token) or self._stored(sha256=_hash(token))

    def session_for(self, caller: Caller) -> str:
        """A cookie's value. It is not the token, since a browser sends cookies to every port of a host."""
        cookie = secrets.token_urlsafe(32)
        with self._database.write() as session:
            session.execute(delete(SessionRow).where(SessionRow.created < now() - SESSION_LENGTH))
            session.add(SessionRow(sha256=_hash(self._secret + cookie), token=caller.id))
        return cookie

    def session_caller(self, cookie: str) -> Caller | None:
        """A new admin token ends every session."""
        live = select(SessionRow.token).where(SessionRow.created > now() - SESSION_LENGTH)
        with self._database.read() as session:
            token = session.scalar(live.filter_by(sha256=_hash(self._secret + cookie)))
        return None if token is None else ADMIN if token == ADMIN.id else self._stored(id=token)

    def end_session(self, cookie: str) -> None:
        with self._database.write() as session:
            session.execute(delete(SessionRow).filter_by(sha256=_hash(self._secret + cookie)))

    def create(self, request: TokenRequest, caller: Caller) -> NewToken:
        token = _new_token()
        project = request.project or (ALL_PROJECTS if request.role == "worker" else caller.project)
        with self._database.write() as session:
            session.add(row := TokenRow(name=request.name, role=request.role, project=project, sha256=_hash(token)))
        return NewToken(**dict(Token.model_validate(row)), token=token)

    def list(self, paging: Paging) -> Page[Token]:
        with self._database.read() as session:
            return page_of(session, select(TokenRow), paging, Token.model_validate)

    def revoke(self, identifier: str) -> None:
        with self._database.write() as session:
            row = session.get(TokenRow, identifier)
            if row is None:
                raise not_found("token", identifier)
            row.revoked = row.revoked or now()

    def _stored(self, **key: str) -> Caller | None:
        with self._database.read() as session:
            query = select(TokenRow.id, TokenRow.role, TokenRow.project).filter_by(revoked=None, **key)
            row: Any = session.execute(query).first()
        return Caller(*row) if row else None


def _hash(token: str) -> str:
    return hashlib.sha256(token.strip().encode()).hexdigest()


def _new_token() -> str:
    return f"flt_{secrets.token_urlsafe(32)}"


def _kept_token(path: Path) -> str:
    if not path.exists():
        with open(path, "x", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(_new_token())
    if token := path.read_text().strip():
        return token
    raise FlatnessError("invalid_setting", f"{path} is empty. Delete it, and the server will make a new token.")
