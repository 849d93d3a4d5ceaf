"""A study's checkpoints: those that have jobs, and those that were given with a result or an error.

Each is stored under a key: its name, or its path if it has no name. What tells a path from the others changes as the
study grows, so those names are worked out when they are read.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.jobs.service import failure_of
from app.storage.tables import DetailRow, JobRow, StudyJobRow, StudyRow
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
        self._names = _names([*(link.name for link, _ in self._jobs), *(each["name"] for each in study.given)])
        self._given = {self._names[each["name"]]: each for each in study.given}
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


def admit(session: Session, study: StudyRow, entry: StudyEntry) -> str | None:
    """The key of a new entry, which is stored here if it has no checkpoint. None for a repeated request."""
    key = entry.name or PATH + (entry.path or checkpoint_row(session, study.project, str(entry.checkpoint)).name)
    stored = entry.model_dump(mode="json", exclude={"path"}) | {"name": key}
    named = select(StudyJobRow.name, JobRow.checkpoint).filter_by(study=study.id, part="test").join(JobRow)
    uploads: dict[str, str] = dict(session.execute(named).all())
    results = {each["name"]: each for each in study.given if each["test"]}
    names = _names([*uploads, *(each["name"] for each in study.given), key])
    for other in (other for other in (*uploads, *results) if names[other] == names[key]):
        if results.get(other) == stored or (entry.checkpoint and uploads.get(other) == entry.checkpoint):
            return None
        raise _name_taken(names[key])
    # A file that was refused gives way to another of its name.
    given = [each for each in study.given if names[each["name"]] != names[key]]
    taken = [names[other] for other in (*uploads, *(each["name"] for each in given))]
    if len({*taken}) < len(taken):  # the new path has lengthened the others' names
        raise _name_taken(max(taken, key=taken.count))
    if len(taken) >= MOST_CHECKPOINTS:
        raise FlatnessError("job_too_large", f"A study takes at most {MOST_CHECKPOINTS} checkpoints.", 413)
    if (entry.test and uploads) or (entry.checkpoint and results):
        raise mixed()
    if entry.test:
        # Those that are there are alike, so the fullest stands for all.
        present = sorted(results.values(), key=lambda each: not each["train"])[:1]
        require_alike([StudyEntry.parse(each | {"name": names[each["name"]][-200:]}) for each in (*present, stored)])
    study.given = given if entry.checkpoint else [*given, stored]
    return key


def _names(keys: Iterable[str]) -> dict[str, str]:
    names = {key: key for key in keys}
    paths = [key for key in names if key.startswith(PATH)]
    return names | dict(zip(paths, shortened([key.removeprefix(PATH) for key in paths]), strict=True))


def _name_taken(name: str) -> FlatnessError:
    return FlatnessError("name_taken", f"The study has another checkpoint named {name!r}. Give a `name`.", 409)
