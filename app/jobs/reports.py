"""Answers that rest on jobs' per-example values, as recipes for the workshop."""

from collections.abc import Iterable, Mapping

from app.jobs.service import failure_of, measurement_of
from app.storage.database import Database
from app.storage.queries import find
from app.storage.tables import JobRow
from flatness.decisions.ranking import rank
from flatness.schema.service import Job

FEW_EXAMPLES = 10_000


def are_small(jobs: Iterable[Job]) -> bool:
    """Or unfinished, so that what is made of them must not be cached."""
    listed = [*jobs]
    return sum(job.settings.examples for job in listed) <= FEW_EXAMPLES or not all(job.is_finished for job in listed)


def measurement_json(database: Database, project: str, identifier: str) -> bytes:
    with database.read() as session:
        return measurement_of(session, find(session, JobRow, project, identifier)).model_dump_json().encode()


def ranking_json(database: Database, project: str, identifiers: Mapping[str, str]) -> bytes:
    with database.read() as session:
        jobs = {name: find(session, JobRow, project, identifier) for name, identifier in identifiers.items()}
        found = {
            name: error.problem if (error := failure_of(job)) else measurement_of(session, job)
            for name, job in jobs.items()
        }
    return rank(found).model_dump_json().encode()
