"""A study is a set of ordinary jobs, which any worker may take. Its result is worked out from them when it is read."""

from contextlib import suppress
from typing import Any

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.datasets.service import Datasets
from app.jobs.queue import Order, Purpose, Queue
from app.jobs.service import joint_progress
from app.storage.database import Database
from app.storage.files import needed_files
from app.storage.queries import Paging, find, of_project, page_of, repeated
from app.storage.tables import JobRow, StudyJobRow, StudyRow
from app.studies.roster import Roster, admit, jobs_of
from flatness.decisions.studies.members import no_data, total_failure
from flatness.decisions.studies.parts import plan_parts
from flatness.decisions.studies.summary import due_for_held_out, summarise
from flatness.errors import FlatnessError
from flatness.revision import engine_revision
from flatness.schema.datasets import BUILT_IN, dataset_name, usual_epsilon
from flatness.schema.service import UNFINISHED, Dataset, Page, Status, Study, StudyEntry, StudyRequest
from flatness.schema.settings import ResolvedSettings, Settings
from flatness.schema.studies import StudyResult


class Studies:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets) -> None:
        self._database, self._queue, self._datasets = database, queue, datasets

    def submit(self, request: StudyRequest, project: str, idempotency_key: str | None) -> Study:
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
                fields = request.model_dump(include={"name", "device", "open"})
                session.add(
                    study := StudyRow(project=project, dataset=dataset, parts=parts, idempotency_key=key, **fields)
                )
                session.flush()
                for entry in request.checkpoints:
                    self._add(session, study, entry)
                self.follow(session, study.id)
        return self.get(project, study.id)

    def add(self, project: str, identifier: str, entry: StudyEntry) -> Study:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            if not study.open:
                raise FlatnessError("study_closed", "The study takes no more checkpoints. Start one with `open`.", 409)
            self._add(session, study, entry)
            return _shown(session, study)

    def close(self, project: str, identifier: str, *, cancel: bool = False) -> Study:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            self._close(session, study, cancel=cancel)
            return _shown(session, study)

    def get(self, project: str, identifier: str) -> Study:
        with self._database.read() as session:
            study = find(session, StudyRow, project, identifier)
            shown, roster = _shown(session, study), Roster(session, study)
            shown.result = summarise(roster.checkpoints(), roster.test_losses, final=shown.status == "succeeded")
            return shown

    def result(self, project: str, identifier: str) -> StudyResult:
        result = self.get(project, identifier).result
        assert result
        return result

    def list(self, project: str, paging: Paging) -> Page[Study]:
        with self._database.read() as session:
            return page_of(session, of_project(StudyRow, project), paging, lambda study: _shown(session, study))

    def delete(self, project: str, identifier: str) -> None:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            self._close(session, study, cancel=True)
            session.execute(delete(StudyJobRow).filter_by(study=study.id))
            session.delete(study)

    def follow(self, session: Session, identifier: str) -> None:
        """Once a closed study's jobs have all ended, measure its contenders on held-out examples.

        This is part of the transaction that closes the study or ends its last job, so it never seems to have ended.
        """
        study = session.get_one(StudyRow, identifier)
        if "held_out" not in study.parts or _shown(session, study).status != "succeeded":
            return
        roster = Roster(session, study)
        # With a contender's file deleted, or a result of the wrong length, the test examples must choose.
        with suppress(FlatnessError, ValueError):
            due = [roster.tests[name] for name in due_for_held_out(roster.checkpoints(), roster.test_losses)]
            for _, job in due:
                checkpoint_row(session, study.project, job.checkpoint)
            for link, job in due:
                order = _order(study, "held_out", job.checkpoint)
                new = self._queue.enqueue(session, order, Purpose.STUDY, was_admitted=True)
                session.add(
                    StudyJobRow(study=study.id, name=link.name, labels=link.labels, part="held_out", job=new.id)
                )

    def renew_unfinished(self) -> None:
        """At start. A study that has not ended measures again what another engine measured, so that it ranks alike."""
        waiting = select(StudyJobRow.study).join(JobRow).where(JobRow.status.in_(UNFINISHED))
        unfinished = select(StudyRow).where(~StudyRow.cancelled, StudyRow.open | StudyRow.id.in_(waiting))
        with self._database.write() as session:
            files = needed_files(session)
            for study in session.scalars(unfinished).all():
                for link, job in jobs_of(session, study):
                    is_outdated = job.result and job.result["provenance"].get("engine") != engine_revision()
                    # If its dataset or its checkpoint was deleted, the result is all there is.
                    if is_outdated and job.dataset_sha256 in files:
                        with suppress(FlatnessError):
                            link.job = self._queue.enqueue(session, Order.of(job), Purpose.STUDY, was_admitted=True).id

    def _parts(self, project: str, request: StudyRequest, name: str) -> dict[str, Any]:
        test = self._datasets.for_work(project, name, request.split)
        train = self._train(project, request, test)
        parts: dict[str, Any] = {}
        sizes = test.examples, train.examples if train else None
        for part, settings in plan_parts(Settings.of(request), *sizes, usual_epsilon(test.name)).items():
            dataset = train if train and part == "train" else test
            self._queue.require_modest(settings)
            parts[part] = {"dataset": dataset.name, "dataset_sha256": dataset.sha256, "settings": settings.model_dump()}
        return parts

    def _train(self, project: str, request: StudyRequest, test: Dataset) -> Dataset | None:
        if request.train_dataset is None:
            return None
        name, splits = dataset_name(request.train_dataset), self._datasets.splits(project, request.train_dataset)
        # Training examples under a name of their own are often uploaded with the default split.
        is_alone = len(splits) == 1 and name not in (*BUILT_IN, test.name)
        return self._datasets.for_work(project, name, request.train_split or (splits[0].split if is_alone else "train"))

    def _add(self, session: Session, study: StudyRow, entry: StudyEntry) -> None:
        if entry.checkpoint and not study.parts:
            raise no_data()
        if (key := admit(session, study, entry)) and entry.checkpoint:
            for part in (part for part in study.parts if part != "held_out"):
                job = self._queue.enqueue(session, _order(study, part, entry.checkpoint), Purpose.STUDY)
                session.add(StudyJobRow(study=study.id, name=key, labels=entry.labels, part=part, job=job.id))

    def _close(self, session: Session, study: StudyRow, *, cancel: bool) -> None:
        if cancel and not _shown(session, study).is_finished:
            study.cancelled = True
            for _, job in jobs_of(session, study):
                self._queue.release(session, job)
            # Else the contenders would count as failed, and the choice would fall to the others.
            session.execute(delete(StudyJobRow).filter_by(study=study.id, part="held_out"))
        if study.open:
            study.open = False
            self.follow(session, study.id)
        self._queue.announce(session, study.id)


def _order(study: StudyRow, part: str, checkpoint: str) -> Order:
    plan = study.parts[part]
    settings = ResolvedSettings.parse(plan["settings"])
    return Order(study.project, checkpoint, plan["dataset"], plan["dataset_sha256"], settings, study.device)


def _shown(session: Session, study: StudyRow) -> Study:
    columns = (StudyJobRow.name, StudyJobRow.part, JobRow.status, JobRow.progress)
    states = session.execute(select(*columns).filter_by(study=study.id).join(JobRow)).all()
    statuses, parts = {state.status for state in states}, [state.part for state in states]
    status: Status = "succeeded"
    error = None
    if study.cancelled:
        status = "cancelled"
    elif study.open or not statuses.isdisjoint(UNFINISHED):
        status = "queued" if statuses == {"queued"} else "running"
    elif len({state.name for state in states if state.status != "succeeded"}) == parts.count("test"):
        error = total_failure((entry.name, entry.error) for entry in Roster(session, study).checkpoints())
        if not states and not study.given:
            error = FlatnessError("invalid_request", "The study was closed before it got a checkpoint.")
        status = "failed" if error else status
    progress = joint_progress([(state.status, state.progress) for state in states])
    # Any checkpoint may need held-out examples. Once the contenders are known, the others' share counts as done.
    if most := parts.count("test") * len(study.parts):
        spared = most - len(states) if "held_out" in parts else 0
        progress.fraction = (progress.fraction * len(states) + spared) / most
    if status in ("succeeded", "failed"):
        progress.fraction = 1
    return Study(
        **{name: getattr(study, name) for name in ("id", "created", "name", "dataset", "open")},
        status=status,
        error=error.problem if error else None,
        checkpoints=parts.count("test") + len(study.given),
        progress=progress,
    )
