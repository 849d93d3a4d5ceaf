"""A study's result in each of its forms, as recipes for the workshop."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json
from starlette.requests import Request

from app.http.workshop import Recipe
from app.services import Services
from app.storage.database import Database
from app.storage.queries import find
from app.storage.tables import StudyRow
from app.studies.roster import Roster
from app.studies.standing import Standing
from flatness.decisions.studies.summary import summarise
from flatness.reports.studies import study_csv, study_notes, study_sentence, study_tables
from flatness.schema.studies import StudyResult

FEW_CHECKPOINTS = 12


@dataclass(frozen=True)
class Reading:
    """Of a study's result, as it stood."""

    project: str
    study: str
    is_final: bool
    version: object

    @classmethod
    def of(cls, project: str, standing: Standing) -> "Reading":
        return cls(project, standing.study.id, standing.study.status == "succeeded", standing.version)

    @property
    def tag(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:12]

    def __call__(self, database: Database) -> StudyResult:
        with database.read(snapshot=True) as session:
            roster = Roster(session, find(session, StudyRow, self.project, self.study))
            return summarise(roster.checkpoints(), roster.test_losses, final=self.is_final)


async def made(request: Request, standing: Standing, recipe: Recipe, *more: object) -> bytes:
    services: Services = request.app.state.services
    reading, is_small = (
        Reading.of(request.state.caller.project, standing),
        standing.study.checkpoints <= FEW_CHECKPOINTS,
    )
    return await services.workshop.made(request, recipe, reading, *more, is_small=is_small)


def as_json(database: Database, reading: Reading, url: str | None) -> bytes:
    return reading(database).model_copy(update={"url": url}).model_dump_json().encode()


def as_csv(database: Database, reading: Reading) -> bytes:
    return study_csv(reading(database)).encode()


async def words_of(request: Request, standing: Standing) -> dict[str, Any]:
    """For its page, which must not wait: those of a large study may be of a moment ago, or empty."""
    services: Services = request.app.state.services
    reading = Reading.of(request.state.caller.project, standing)
    if standing.study.checkpoints <= FEW_CHECKPOINTS:
        text: bytes | None = await made(request, standing, _as_words)
    else:
        text = await services.workshop.made_lately(request, f"study {reading.study}", _as_words, reading)
    words = json.loads(text) if text else {"sentence": "", "notes": [], "tables": [], "version": ""}
    return words | {"is_current": words["version"] == reading.tag}


def _as_words(database: Database, reading: Reading) -> bytes:
    result = reading(database)
    sentence, tables = (
        result.runs and study_sentence(result),
        [each._asdict() for each in study_tables(result) if each.rows],
    )
    return to_json({"sentence": sentence, "notes": [*study_notes(result)], "tables": tables, "version": reading.tag})
