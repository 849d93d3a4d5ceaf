"""Lookups that every kind of resource shares. Each is bound to one project."""

import hashlib
import json
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from pydantic import BaseModel
from sqlalchemy import Select, select
from sqlalchemy.orm import Session

from app.storage.tables import Owned
from flatness.errors import FlatnessError
from flatness.schema.service import Page

AnyRow = TypeVar("AnyRow", bound=Owned)
Item = TypeVar("Item")


class Paging(NamedTuple):
    limit: int = 50
    cursor: str | None = None


def of_project(table: type[AnyRow], project: str, **equal: object) -> Select[AnyRow]:
    """Conditions that are None are left out."""
    return select(table).filter_by(project=project, **{key: value for key, value in equal.items() if value is not None})


def find(session: Session, table: type[AnyRow], project: str, identifier: str) -> AnyRow:
    row = session.get(table, identifier)
    if row is None or row.project != project:
        raise not_found(table.__name__.removesuffix("Row").lower(), identifier)
    return row


def repeated(
    session: Session, table: type[AnyRow], project: str, idempotency_key: str | None, request: BaseModel
) -> tuple[AnyRow | None, str | None]:
    """The row that this key and request made before, and the key to store. Another request is never a repeat."""
    if idempotency_key is None:
        return None, None
    # Without defaults, so that an option that a later release adds does not change it.
    asked = json.dumps(request.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    key = hashlib.sha256((idempotency_key + asked).encode()).hexdigest()
    return session.scalar(of_project(table, project, idempotency_key=key)), key


def not_found(kind: str, identifier: str) -> FlatnessError:
    return FlatnessError(
        "not_found", f"This project has no {kind} {identifier[:100]!r}. List them to see the ids.", 404
    )


def in_use(detail: str) -> FlatnessError:
    return FlatnessError("in_use", detail, 409)


def page_of(session: Session, query: Select[AnyRow], paging: Paging, shown: Callable[[AnyRow], Item]) -> Page[Item]:
    table = query.column_descriptions[0]["entity"]
    if paging.cursor:
        query = query.where(table.id < paging.cursor)
    rows = session.scalars(query.order_by(table.id.desc()).limit(paging.limit + 1)).all()
    more = len(rows) > paging.limit
    return Page(items=[shown(row) for row in rows[: paging.limit]], next=rows[paging.limit - 1].id if more else None)
