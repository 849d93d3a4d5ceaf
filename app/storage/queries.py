"""Lookups that every kind of resource shares. Each is bound to one project."""

import hashlib
import json
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel
from sqlalchemy import ColumnElement, Select, Text, cast, or_, select
from sqlalchemy.orm import Session

from app.storage.tables import Owned, StudyJobRow, StudyRow, TokenRow
from flatness.errors import FlatnessError
from flatness.schema.service import Page

AnyRow = TypeVar("AnyRow", bound=Owned)
Item = TypeVar("Item")

# The columns that a search looks at, in any table that has them.
NAMES, LABELS = ("name", "checkpoint_name", "baseline_name", "dataset"), ("labels",)
HASHES = ("id", "checkpoint", "sha256")


class Paging(NamedTuple):
    limit: int = 50
    cursor: str | None = None
    search: str = ""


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


def no_result(finding: str) -> FlatnessError:
    return FlatnessError("no_result", f"{finding}, so it has no such result. Wait until it has succeeded.", 409)


def in_use(detail: str) -> FlatnessError:
    return FlatnessError("in_use", detail, 409)


def _mentions(table: Any, word: str) -> ColumnElement[bool]:
    """In a name or a label, or at the start of a hash. JSON holds other scripts as escapes, and `a=b` as a pair."""
    key, is_a_pair, value = json.dumps(word)[1:-1].partition("=")
    in_json = [f'{key}": {quote}{value}' for quote in ('"', "")] if is_a_pair else [key]

    def within(owner: Any) -> list[ColumnElement[bool]]:
        def columns(names: tuple[str, ...]) -> list[Any]:
            return [getattr(owner, name) for name in names if hasattr(owner, name)]

        return [
            *(column.icontains(word, autoescape=True) for column in columns(NAMES)),
            *(
                column.startswith(word.lower(), autoescape=True)
                for column in columns(HASHES)
                if len(word) >= 6 and owner is not TokenRow
            ),
            *(cast(column, Text).icontains(text, autoescape=True) for column in columns(LABELS) for text in in_json),
        ]

    entries = [table.id.in_(select(StudyJobRow.study).where(or_(*within(StudyJobRow))))] if table is StudyRow else []
    return or_(*within(table), *entries)


def page_of(session: Session, query: Select[AnyRow], paging: Paging, shown: Callable[[AnyRow], Item]) -> Page[Item]:
    table = query.column_descriptions[0]["entity"]
    for word in paging.search.split()[:8]:
        query = query.where(_mentions(table, word))
    if paging.cursor:
        query = query.where(table.id < paging.cursor)
    rows = session.scalars(query.order_by(table.id.desc()).limit(paging.limit + 1)).all()
    more = len(rows) > paging.limit
    return Page(items=[shown(row) for row in rows[: paging.limit]], next=rows[paging.limit - 1].id if more else None)
