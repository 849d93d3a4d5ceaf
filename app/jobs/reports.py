"""Answers that rest on jobs' per-example values, as recipes for the workshop."""

from collections.abc import Iterable, Mapping

from app.jobs.service import failure_of, measurement_of
from app.storage.database import Database
from app.storage.queries import find, no_result
from app.storage.tables import JobRow
from flatness.decisions.ranking import rank
from flatness.schema.service import Job

FEW_EXAMPLES = 10_000


def are_small(jobs: Iterable[Job]) -> bool:
    listed = [*jobs]
    for job in (job for job in listed if not job.is_finished):
        raise no_result(f"The job {job.id} is {job.status}")
    return sum(job.settings.examples for job in listed) <= FEW_EXAMPLES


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
