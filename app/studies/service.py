"""A study is a set of ordinary jobs, which any worker may take. Its result is worked out from them when it is read."""

from collections.abc import Sequence
from contextlib import suppress

from sqlalchemy import delete, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.datasets.service import Datasets
from app.jobs.queue import Order, Purpose, Queue
from app.jobs.service import failure_of, joint_progress
from app.storage.database import Database
from app.storage.files import needed_files
from app.storage.queries import Paging, find, of_project, page_of, repeated
from app.storage.tables import DetailRow, JobRow, StudyJobRow, StudyRow
from flatness.decisions.studies.naming import labels_in
from flatness.decisions.studies.parts import contenders, plan_parts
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

    def follow(self, session: Session, identifier: str) -> None:
        """Once a closed study's jobs have all ended, measure its contenders on held-out examples.

        This is part of the transaction that closes the study or ends its last job, so it never seems to have ended.
        """
        study = session.get_one(StudyRow, identifier)
        if "held_out" not in study.parts or _shown(session, study).status != "succeeded":
            return
        jobs = _jobs(session, study)
        failed = {link.name for link, job in jobs if job.status != "succeeded"}
        held_out = {link.name for link, _ in jobs if link.part == "held_out"}
        tests = {link.name: (link, job) for link, job in jobs if link.part == "test" and link.name not in failed}
        # With a contender's file deleted, or a result of the wrong length, the test examples must choose.
        with suppress(FlatnessError, ValueError):
            losses = {name: _losses(session, job) for name, (_, job) in tests.items()}
            due = [tests[name] for name in contenders(losses) if name not in held_out]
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
        for part in (part for part in study.parts if part != "held_out"):
            job = self._queue.enqueue(session, _order(study, part, entry.checkpoint), Purpose.STUDY)
            labels = labels_in(name) | entry.labels
            session.add(StudyJobRow(study=study.id, name=name, labels=labels, part=part, job=job.id))

    def _close(self, session: Session, study: StudyRow, *, cancel: bool) -> None:
        if cancel and not _shown(session, study).is_finished:
            study.cancelled = True
            for _, job in _jobs(session, study):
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


def _losses(session: Session, job: JobRow) -> list[float]:
    """Each example's robust loss."""
    losses: list[float] = session.scalars(select(DetailRow.per_example["robust_loss"]).filter_by(id=job.id)).one()
    return losses


def _jobs(session: Session, study: StudyRow) -> Sequence[tuple[StudyJobRow, JobRow]]:
    return session.execute(
        select(StudyJobRow, JobRow).filter_by(study=study.id).join(JobRow).order_by(StudyJobRow.id)
    ).all()


def _shown(session: Session, study: StudyRow) -> Study:
    query = select(StudyJobRow.part, JobRow.status, JobRow.progress).filter_by(study=study.id).join(JobRow)
    states = session.execute(query).all()
    statuses, parts = {state.status for state in states}, [state.part for state in states]
    status: Status = "succeeded"
    if study.cancelled:
        status = "cancelled"
    elif study.open or not statuses.isdisjoint(UNFINISHED):
        status = "queued" if statuses == {"queued"} else "running"
    progress = joint_progress([(state.status, state.progress) for state in states])
    # Any checkpoint may need held-out examples. Once the contenders are known, the others' share counts as done.
    if most := parts.count("test") * len(study.parts):
        spared = most - len(states) if "held_out" in parts or status == "succeeded" else 0
        progress.fraction = (progress.fraction * len(states) + spared) / most
    return Study(
        **{name: getattr(study, name) for name in ("id", "created", "name", "dataset", "open")},
        status=status,
        checkpoints=parts.count("test"),
        progress=progress,
    )


def _result(session: Session, study: StudyRow) -> StudyResult:
    fields: dict[str, dict[str, object]] = {}
    tests, jobs = {}, _jobs(session, study)
    for link, job in jobs:
        entry = fields.setdefault(link.name, {"name": link.name, "labels": link.labels})
        entry[link.part] = job.result
        if error := failure_of(job):
            entry.setdefault("error", error.problem)
        if link.part == "test":
            tests[link.name] = job
    return summarise(
        [StudiedCheckpoint.model_validate(entry) for entry in fields.values()],
        lambda name: _losses(session, tests[name]),
        has_ended=not study.open and all(job.status not in UNFINISHED for _, job in jobs),
    )
