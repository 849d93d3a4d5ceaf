"""A study's checkpoints: those that have jobs, and those that were given with a result or an error.

Each is stored under a key: its name, or its path if it has no name. What tells a path from the others changes as the
study grows, so those names are worked out when they are read.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_rows
from app.jobs.service import failure_of
from app.storage.tables import DetailRow, JobRow, StudyGivenRow, StudyJobRow, StudyRow
from flatness.decisions.studies.members import mixed, require_alike
from flatness.decisions.studies.naming import shortened
from flatness.errors import FlatnessError
from flatness.schema.service import StudyEntry
from flatness.schema.studies import StudiedCheckpoint, as_meant

MOST_CHECKPOINTS = 1000
PATH = "path:"  # starts a key that is a path


class Roster:
    def __init__(self, session: Session, study: StudyRow) -> None:
        self._session, self._jobs = session, jobs_of(session, study)
        given = session.scalars(select(StudyGivenRow.entry).filter_by(study=study.id).order_by(StudyGivenRow.id)).all()
        self._names = shown_names([*(link.name for link, _ in self._jobs), *(each["name"] for each in given)])
        self._given = {self._names[each["name"]]: each for each in given}
        self.tests = {self._names[link.name]: (link, job) for link, job in self._jobs if link.part == "test"}

    def checkpoints(self) -> list[StudiedCheckpoint]:
        fields: dict[str, dict[str, Any]] = {}
        for link, job in self._jobs:
            entry = fields.setdefault(self._names[link.name], {"labels": as_meant(link.labels)})
            entry[link.part] = job.result
            if error := failure_of(job):
                entry.setdefault("error", error.problem)
        return [StudiedCheckpoint(**own | {"name": name}) for name, own in (fields | self._given).items()]

    def test_losses(self, name: str) -> list[float] | None:
        if name in self._given:
            return self._given[name].get("robust_losses")
        query = select(DetailRow.per_example["robust_loss"]).filter_by(id=self.tests[name][1].id)
        losses: list[float] = self._session.scalars(query).one()
        return losses


def jobs_of(session: Session, study: StudyRow) -> Sequence[tuple[StudyJobRow, JobRow]]:
    return session.execute(
        select(StudyJobRow, JobRow).filter_by(study=study.id).join(JobRow).order_by(StudyJobRow.id)
    ).all()


def admit(session: Session, study: StudyRow, entries: Sequence[StudyEntry]) -> dict[str, StudyEntry]:
    """The entries that need jobs, by key: new ones, and repeated ones whose jobs were lost. Given ones are stored."""
    uploads = checkpoint_rows(session, study.project, {entry.checkpoint for entry in entries if entry.checkpoint})
    keys = [entry.name or PATH + (entry.path or uploads[str(entry.checkpoint)].name) for entry in entries]
    linked = select(StudyJobRow.name, JobRow.checkpoint, JobRow.status).filter_by(study=study.id).join(JobRow)
    jobs = session.execute(linked).all()
    checkpoints = {job.name: job.checkpoint for job in jobs}
    lost = {job.name for job in jobs if job.status in ("failed", "cancelled")}
    given = {row.name: row for row in session.scalars(select(StudyGivenRow).filter_by(study=study.id))}
    names, holders, due = shown_names([*checkpoints, *given, *keys]), dict[str, str](), {}
    for key in (*checkpoints, *given):
        if holders.setdefault(names[key], key) != key:  # a new path has lengthened the others' names
            raise _name_taken(names[key])
    for key, entry in zip(keys, entries, strict=True):
        stored = {} if entry.checkpoint else entry.model_dump(mode="json", exclude={"path"}) | {"name": key}
        holder = holders.get(names[key], "")
        if holder in given and not given[holder].is_a_result:  # a file that was refused gives way to another
            session.flush()
            session.delete(given.pop(holder))
            session.flush()
        elif holder:
            if given[holder].entry != stored if holder in given else checkpoints[holder] != entry.checkpoint:
                raise _name_taken(names[key])
            if holder in lost:
                session.execute(delete(StudyJobRow).filter_by(study=study.id, name=holder))
                due[holder] = entry
            continue
        holders[names[key]] = key
        if entry.checkpoint:
            checkpoints[key], due[key] = entry.checkpoint, entry
        else:
            given[key] = StudyGivenRow(study=study.id, name=key, is_a_result=bool(entry.test), entry=stored)
            session.add(given[key])
    if len(holders) > MOST_CHECKPOINTS:
        raise FlatnessError("job_too_large", f"A study takes at most {MOST_CHECKPOINTS} checkpoints.", 413)
    results = [row for row in given.values() if row.is_a_result]
    if results and checkpoints:
        raise mixed()
    # Those that are there are alike, so the first stands for all.
    checked = {row.name: row.entry for row in (*results[:1], *(row for row in results if row.name in keys))}
    require_alike([StudyEntry.parse(entry | {"name": names[key][-200:]}) for key, entry in checked.items()])
    return due


def shown_names(keys: Iterable[str]) -> dict[str, str]:
    names = {key: key for key in keys}
    paths = [key for key in names if key.startswith(PATH)]
    return names | dict(zip(paths, shortened([key.removeprefix(PATH) for key in paths]), strict=True))


def _name_taken(name: str) -> FlatnessError:
    return FlatnessError("name_taken", f"The study has another checkpoint named {name!r}. Give a `name`.", 409)
