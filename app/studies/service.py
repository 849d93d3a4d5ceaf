"""A study is a set of ordinary jobs, which any worker may take. Its result is worked out from them when it is read."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.datasets.service import Datasets
from app.jobs.queue import Order, Purpose, Queue
from app.storage.database import Database
from app.storage.files import needed_files
from app.storage.queries import Paging, find, of_project, page_of, repeated
from app.storage.tables import JobRow, StudyGivenRow, StudyJobRow, StudyRow
from app.studies.roster import Roster, admit, jobs_of, shown_names
from app.studies.standing import Standing, standing_of
from flatness.decisions.studies.members import no_data
from flatness.decisions.studies.parts import plan_parts
from flatness.decisions.studies.summary import due_for_held_out
from flatness.errors import FlatnessError
from flatness.revision import engine_revision
from flatness.schema.datasets import BUILT_IN, dataset_name, usual_epsilon
from flatness.schema.service import UNFINISHED, Dataset, Page, Study, StudyEntry, StudyRequest
from flatness.schema.settings import ResolvedSettings, Settings


class Studies:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets) -> None:
        self._database, self._queue, self._datasets = database, queue, datasets
        self._choosing = threading.Lock()

    def submit(self, request: StudyRequest, project: str, idempotency_key: str | None) -> Standing:
        if not request.checkpoints and not request.open:
            raise FlatnessError("invalid_request", "A study needs `checkpoints`, or `open` to take them later.")
        if request.auto_epsilon:
            raise FlatnessError(
                "invalid_request",
                "A study needs one ε for all its checkpoints, so `epsilon` must be a number here. `flatness study "
                "--epsilon auto` and `Client.study` find one. Or take `result.settings.epsilon` from a job with auto.",
            )
        parts = self._parts(project, request, request.dataset) if request.dataset else {}
        dataset = parts["test"]["dataset"] if parts else ""
        with self._database.write() as session:
            study, key = repeated(session, StudyRow, project, idempotency_key, request)
            if study is None:
                fields = request.model_dump(include={"name", "device", "open"}) | {
                    "awaits_contenders": "held_out" in parts
                }
                session.add(
                    study := StudyRow(project=project, dataset=dataset, parts=parts, idempotency_key=key, **fields)
                )
                session.flush()
                self._add(session, study, request.checkpoints)
        self.advance()
        return self.standing(project, study.id)

    def add(self, project: str, identifier: str, entry: StudyEntry) -> Study:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            if not study.open:
                raise FlatnessError("study_closed", "The study takes no more checkpoints. Start one with `open`.", 409)
            self._add(session, study, [entry])
        return self.standing(project, identifier).study

    def close(self, project: str, identifier: str, *, cancel: bool = False) -> Study:
        with self._database.write() as session:
            self._close(session, find(session, StudyRow, project, identifier), cancel=cancel)
        self.advance()
        return self.standing(project, identifier).study

    def standing(self, project: str, identifier: str) -> Standing:
        with self._database.read(snapshot=True) as session:
            return standing_of(session, find(session, StudyRow, project, identifier))

    def uploads(self, project: str, identifier: str) -> dict[str, str]:
        """The names of its checkpoints, by their ids."""
        with self._database.read() as session:
            study = find(session, StudyRow, project, identifier)
            linked = select(StudyJobRow.name, JobRow.checkpoint).filter_by(study=study.id, part="test").join(JobRow)
            keys: dict[str, str] = dict(session.execute(linked.order_by(StudyJobRow.id)).all())
        return {keys[key]: name for key, name in shown_names(keys).items()}

    def list(self, project: str, paging: Paging) -> Page[Study]:
        with self._database.read() as session:
            return page_of(session, of_project(StudyRow, project), paging, lambda row: standing_of(session, row).study)

    def delete(self, project: str, identifier: str) -> None:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            self._close(session, study, cancel=True)
            for table in (StudyJobRow, StudyGivenRow):
                session.execute(delete(table).filter_by(study=study.id))
            session.delete(study)

    def advance(self) -> None:
        """Once a closed study's jobs have all ended, measure its contenders on held-out examples, or else end it."""
        if not self._choosing.acquire(blocking=False):
            return  # the caretaker's next round does what the thread that is at it does not
        try:
            while due := self._due():
                for identifier, links in due:
                    self._measure_held_out(identifier, links, self._contenders(identifier))
        finally:
            self._choosing.release()

    def _due(self) -> Sequence[tuple[str, int]]:
        with self._database.read() as session:
            closed = session.scalars(select(StudyRow.id).where(StudyRow.awaits_contenders, ~StudyRow.open)).all()
            return [(study, links) for study in closed if (links := _ended_links(session, study)) is not None]

    def _contenders(self, identifier: str) -> Sequence[tuple[StudyJobRow, JobRow]]:
        # With a result of the wrong length, the test examples must choose.
        with self._database.read(snapshot=True) as session, suppress(ValueError):
            if (study := session.get(StudyRow, identifier)) and "held_out" in study.parts:
                roster = Roster(session, study)
                return [roster.tests[name] for name in due_for_held_out(roster.checkpoints(), roster.test_losses)]
        return []

    def _measure_held_out(self, identifier: str, links: int, due: Sequence[tuple[StudyJobRow, JobRow]]) -> None:
        with self._database.write() as session:
            study = session.get(StudyRow, identifier)
            if not (study and study.awaits_contenders and _ended_links(session, identifier) == links):
                return  # another server was quicker
            orders, jobs = [_order(study, "held_out", job.checkpoint) for _, job in due], []
            with suppress(FlatnessError):  # with a contender's file deleted, the test examples must choose
                jobs = self._queue.enqueue(session, orders, Purpose.STUDY, was_admitted=True)
            for (link, _), job in zip(due, jobs, strict=False):
                session.add(
                    StudyJobRow(study=study.id, name=link.name, labels=link.labels, part="held_out", job=job.id)
                )
            study.awaits_contenders = bool(jobs)  # one that fails may leave room for others
            self._queue.announce(session, study.id)

    def renew_unfinished(self) -> None:
        """At start. A study that has not ended measures again what another engine measured, so that it ranks alike."""
        waiting = select(StudyJobRow.study).join(JobRow).where(JobRow.status.in_(UNFINISHED))
        unfinished = select(StudyRow).where(~StudyRow.cancelled, StudyRow.open | StudyRow.id.in_(waiting))
        with self._database.write(is_long=True) as session:
            files = needed_files(session)
            for study in session.scalars(unfinished).all():
                for link, job in jobs_of(session, study):
                    is_outdated = job.result and job.result["provenance"].get("engine") != engine_revision()
                    # If its dataset or its checkpoint was deleted, the result is all there is.
                    if is_outdated and job.dataset_sha256 in files:
                        with suppress(FlatnessError):
                            (new,) = self._queue.enqueue(session, [Order.of(job)], Purpose.STUDY, was_admitted=True)
                            link.job = new.id

    def _parts(self, project: str, request: StudyRequest, name: str) -> dict[str, Any]:
        test = self._datasets.get(project, name, request.split)
        train = self._train(project, request, test)
        parts: dict[str, Any] = {}
        sizes = test.examples, train.examples if train else None
        for part, settings in plan_parts(Settings.of(request), *sizes, usual_epsilon(test.name)).items():
            dataset = train if train and part == "train" else test
            self._queue.require_modest(settings)
            parts[part] = {
                "dataset": dataset.name,
                "dataset_sha256": dataset.sha256,
                "settings": settings.model_dump(),
                "split": dataset.split,
            }
        return parts

    def _train(self, project: str, request: StudyRequest, test: Dataset) -> Dataset | None:
        if request.train_dataset is None:
            return None
        name, splits = dataset_name(request.train_dataset), self._datasets.splits(project, request.train_dataset)
        # Training examples under a name of their own are often uploaded with the default split.
        is_alone = len(splits) == 1 and name not in (*BUILT_IN, test.name)
        return self._datasets.get(project, name, request.train_split or (splits[0].split if is_alone else "train"))

    def _add(self, session: Session, study: StudyRow, entries: Sequence[StudyEntry]) -> None:
        if (due := admit(session, study, entries)) and not study.parts:
            raise no_data()
        wanted = [(key, part) for key in due for part in study.parts if part != "held_out"]
        first = {part: _order(study, part, "") for part in study.parts}
        orders = [replace(first[part], checkpoint=str(due[key].checkpoint)) for key, part in wanted]
        for (key, part), job in zip(wanted, self._queue.enqueue(session, orders, Purpose.STUDY), strict=True):
            session.add(StudyJobRow(study=study.id, name=key, labels=due[key].labels, part=part, job=job.id))

    def _close(self, session: Session, study: StudyRow, *, cancel: bool) -> None:
        if cancel and not standing_of(session, study).study.is_finished:
            study.cancelled, study.awaits_contenders = True, False
            self._queue.release(session, select(StudyJobRow.job).filter_by(study=study.id))
            # Else the contenders would count as failed, and the choice would fall to the others.
            session.execute(delete(StudyJobRow).filter_by(study=study.id, part="held_out"))
        study.open = False
        self._queue.announce(session, study.id)


def _ended_links(session: Session, study: str) -> int | None:
    """How many jobs the study has, if they have all ended."""
    statuses = select(JobRow.status).join(StudyJobRow).where(StudyJobRow.study == study)
    if session.scalar(statuses.where(JobRow.status.in_(UNFINISHED)).limit(1)):
        return None
    return len(session.scalars(statuses).all())


def _order(study: StudyRow, part: str, checkpoint: str) -> Order:
    plan = study.parts[part]
    settings = ResolvedSettings.parse(plan["settings"])
    return Order(study.project, checkpoint, plan["dataset"], plan["dataset_sha256"], settings, study.device)
