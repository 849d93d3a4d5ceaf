"""A study is a set of ordinary jobs, which any worker may take. Its result is worked out from them when it is read."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.datasets.service import Datasets
from app.jobs.queue import Order, Purpose, Queue
from app.jobs.service import failure_of, joint_progress, measurement_of
from app.storage.database import Database
from app.storage.files import needed_files
from app.storage.queries import Paging, find, of_project, page_of, repeated
from app.storage.tables import JobRow, StudyJobRow, StudyRow
from flatness.decisions.studies.naming import labels_in
from flatness.decisions.studies.parts import plan_parts
from flatness.decisions.studies.summary import summarise
from flatness.errors import FlatnessError
from flatness.revision import engine_revision
from flatness.schema.datasets import BUILT_IN, dataset_name, usual_epsilon
from flatness.schema.service import UNFINISHED, Dataset, Page, Status, Study, StudyEntry, StudyRequest
from flatness.schema.settings import ResolvedSettings, Settings
from flatness.schema.studies import StudiedCheckpoint, StudyResult

MOST_CHECKPOINTS = 1000


class Studies:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets) -> None:
        self._database, self._queue, self._datasets = database, queue, datasets

    def submit(self, request: StudyRequest, project: str, idempotency_key: str | None) -> Study:
        if not request.checkpoints and not request.open:
            raise FlatnessError("invalid_request", "A study needs `checkpoints`, or `open` to take them later.")
        test, train = self._datasets.for_work(project, request.dataset, request.split), self._train(project, request)
        parts = {}
        sizes = test.examples, train.examples if train else None
        for part, settings in plan_parts(Settings.of(request), *sizes, usual_epsilon(test.name)).items():
            dataset = train if train and part == "train" else test
            self._queue.require_modest(settings)
            parts[part] = {"dataset": dataset.name, "dataset_sha256": dataset.sha256, "settings": settings.model_dump()}
        with self._database.write() as session:
            study, key = repeated(session, StudyRow, project, idempotency_key, request)
            if study is None:
                fields = request.model_dump(include={"name", "device", "open"})
                session.add(
                    study := StudyRow(project=project, dataset=test.name, parts=parts, idempotency_key=key, **fields)
                )
                session.flush()
                for entry in request.checkpoints:
                    self._add(session, study, entry)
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
            return _shown(session, study).model_copy(update={"result": _result(session, study)})

    def result(self, project: str, identifier: str) -> StudyResult:
        with self._database.read() as session:
            return _result(session, find(session, StudyRow, project, identifier))

    def list(self, project: str, paging: Paging) -> Page[Study]:
        with self._database.read() as session:
            return page_of(session, of_project(StudyRow, project), paging, lambda study: _shown(session, study))

    def delete(self, project: str, identifier: str) -> None:
        with self._database.write() as session:
            study = find(session, StudyRow, project, identifier)
            self._close(session, study, cancel=True)
            session.execute(delete(StudyJobRow).filter_by(study=study.id))
            session.delete(study)

    def renew_unfinished(self) -> None:
        """At start. A study that has not ended measures again what another engine measured, so that it ranks alike."""
        waiting = select(StudyJobRow.study).join(JobRow).where(JobRow.status.in_(UNFINISHED))
        unfinished = select(StudyRow).where(~StudyRow.cancelled, StudyRow.open | StudyRow.id.in_(waiting))
        with self._database.write() as session:
            files = needed_files(session)
            for study in session.scalars(unfinished).all():
                for link, job in _jobs(session, study):
                    is_outdated = job.result and job.result["provenance"].get("engine") != engine_revision()
                    # If its dataset or its checkpoint was deleted, the result is all there is.
                    if is_outdated and job.dataset_sha256 in files:
                        with suppress(FlatnessError):
                            link.job = self._queue.enqueue(session, Order.of(job), Purpose.STUDY, was_admitted=True).id

    def _train(self, project: str, request: StudyRequest) -> Dataset | None:
        if request.train_dataset is None:
            return None
        name, splits = dataset_name(request.train_dataset), self._datasets.splits(project, request.train_dataset)
        # Training examples under a name of their own are often uploaded with the default split.
        is_alone = len(splits) == 1 and name not in (*BUILT_IN, dataset_name(request.dataset))
        return self._datasets.for_work(project, name, request.train_split or (splits[0].split if is_alone else "train"))

    def _add(self, session: Session, study: StudyRow, entry: StudyEntry) -> None:
        name = entry.name or checkpoint_row(session, study.project, entry.checkpoint).name
        named = select(StudyJobRow.name, JobRow.checkpoint).filter_by(study=study.id, part="test").join(JobRow)
        present: dict[str, str] = dict(session.execute(named).all())
        if present.get(name) == entry.checkpoint:
            return  # a repeated request
        if name in present:
            raise FlatnessError("name_taken", f"The study has another checkpoint named {name!r}. Give a `name`.", 409)
        if len(present) >= MOST_CHECKPOINTS:
            raise FlatnessError("job_too_large", f"A study takes at most {MOST_CHECKPOINTS} checkpoints.", 413)
        for part, plan in study.parts.items():
            settings = ResolvedSettings.parse(plan["settings"])
            order = Order(
                study.project, entry.checkpoint, plan["dataset"], plan["dataset_sha256"], settings, study.device
            )
            job = self._queue.enqueue(session, order, Purpose.STUDY)
            labels = labels_in(name) | entry.labels
            session.add(StudyJobRow(study=study.id, name=name, labels=labels, part=part, job=job.id))

    def _close(self, session: Session, study: StudyRow, *, cancel: bool) -> None:
        if cancel and not _shown(session, study).is_finished:
            study.cancelled = True
            for _, job in _jobs(session, study):
                self._queue.release(session, job)
        study.open = False
        self._queue.announce(session, study.id)


def _jobs(session: Session, study: StudyRow) -> Sequence[tuple[StudyJobRow, JobRow]]:
    return session.execute(
        select(StudyJobRow, JobRow).filter_by(study=study.id).join(JobRow).order_by(StudyJobRow.id)
    ).all()


def _shown(session: Session, study: StudyRow) -> Study:
    states = session.execute(select(JobRow.status, JobRow.progress).join(StudyJobRow).filter_by(study=study.id)).all()
    statuses = {status for status, _ in states}
    status: Status = "succeeded"
    if study.cancelled:
        status = "cancelled"
    elif study.open or not statuses.isdisjoint(UNFINISHED):
        status = "queued" if statuses == {"queued"} else "running"
    return Study(
        **{name: getattr(study, name) for name in ("id", "created", "name", "dataset", "open")},
        status=status,
        checkpoints=len(states) // len(study.parts),
        progress=joint_progress(states),
    )


def _result(session: Session, study: StudyRow) -> StudyResult:
    fields: dict[str, dict[str, object]] = {}
    tests = {}
    for link, job in _jobs(session, study):
        entry = fields.setdefault(link.name, {"name": link.name, "labels": link.labels})
        entry[link.part] = job.result
        if error := failure_of(job):
            entry.setdefault("error", error.problem)
        if link.part == "test":
            tests[link.name] = job
    return summarise(
        [StudiedCheckpoint.model_validate(entry) for entry in fields.values()],
        "held_out" in study.parts,
        lambda name: measurement_of(session, tests[name]).per_example.robust_loss,
    )
