"""A check is a series of looks. Each is a job per model, so a baseline's stored results serve every later check."""

import re
from collections.abc import Sequence

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, aliased

from app.checkpoints.service import checkpoint_row
from app.checks.baselines import baseline_row
from app.datasets.service import Datasets
from app.jobs.queue import Order, Purpose, Queue
from app.jobs.service import failure_of, joint_progress, measurement_of
from app.storage.database import Database
from app.storage.queries import Paging, find, in_use, of_project, page_of, repeated
from app.storage.tables import CheckRow, JobRow
from flatness.decisions.gate.comparison import compare
from flatness.decisions.gate.looks import Look, plan_looks
from flatness.errors import FlatnessError, named
from flatness.schema.checks import Comparison, Policy
from flatness.schema.datasets import usual_epsilon
from flatness.schema.service import Check, CheckRequest, Page, Status
from flatness.schema.settings import ResolvedSettings, Settings


class Checks:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets) -> None:
        self._database, self._queue, self._datasets = database, queue, datasets

    def submit(self, request: CheckRequest, project: str, idempotency_key: str | None) -> Check:
        dataset = self._datasets.for_work(project, request.dataset, request.split)
        settings = Settings.of(request).resolved(dataset.examples, usual_epsilon(dataset.name))
        name = None if re.fullmatch("[0-9a-f]{64}", request.baseline or "") else request.baseline
        with self._database.write() as session:
            check, key = repeated(session, CheckRow, project, idempotency_key, request)
            if check is None:
                check = CheckRow(
                    project=project,
                    checkpoint=request.checkpoint,
                    checkpoint_name=checkpoint_row(session, project, request.checkpoint).name,
                    baseline_checkpoint=baseline_row(session, project, name).checkpoint if name else request.baseline,
                    baseline_name=name,
                    dataset=dataset.name,
                    dataset_sha256=dataset.sha256,
                    available=dataset.examples,
                    device=request.device,
                    settings=settings.model_dump(),
                    policy=request.policy.model_dump(),
                    labels=request.labels,
                    idempotency_key=key,
                )
                self._queue.require_modest(_looks(check)[-1].settings)
                self._take(session, check, _looks(check)[0])
                session.add(check)
        self.advance()
        return self.get(project, check.id)

    def advance(self) -> None:
        """Judge every look whose jobs have ended. Any server may call this at any time."""
        while due := self._due():
            for check in due:
                self._record(check.id, check.look, self._judged(check))

    def get(self, project: str, identifier: str) -> Check:
        with self._database.read() as session:
            return _shown(session, find(session, CheckRow, project, identifier))

    def list(self, project: str, paging: Paging, baseline: str | None = None) -> Page[Check]:
        with self._database.read() as session:
            query = of_project(CheckRow, project, baseline_name=baseline)
            return page_of(session, query, paging, lambda check: _shown(session, check))

    def cancel(self, project: str, identifier: str) -> Check:
        with self._database.write() as session:
            check = find(session, CheckRow, project, identifier)
            if check.status == "running":
                self._end(session, check, "cancelled")
            return _shown(session, check)

    def delete(self, project: str, identifier: str) -> None:
        with self._database.write() as session:
            check = find(session, CheckRow, project, identifier)
            if check.status == "running":
                raise in_use("The check has not ended. Cancel it first.")
            session.delete(check)

    def _due(self) -> Sequence[CheckRow]:
        ours, theirs, lost = aliased(JobRow), aliased(JobRow), ("failed", "cancelled")
        both = (ours.status == "succeeded") & or_(theirs.id.is_(None), theirs.status == "succeeded")
        query = select(CheckRow).filter_by(status="running").join(ours, ours.id == CheckRow.candidate_job)
        query = query.outerjoin(theirs, theirs.id == CheckRow.baseline_job)
        with self._database.read() as session:
            return session.scalars(query.where(or_(both, ours.status.in_(lost), theirs.status.in_(lost)))).all()

    def _judged(self, check: CheckRow) -> Comparison | FlatnessError:
        with self._database.read() as session:
            candidate, *baseline = _jobs(session, check)
            if error := failure_of(candidate):
                return error
            if baseline and (error := failure_of(baseline[0])):
                return error.about("The baseline")
            try:
                ours, theirs = measurement_of(session, candidate), baseline and measurement_of(session, baseline[0])
                return compare(ours, theirs or None, Policy.parse(check.policy), _looks(check)[check.look - 1])
            except (
                FlatnessError,
                ValueError,
                LookupError,
                TypeError,
            ) as error:  # one bad result must not stop the rest
                return named(error)

    def _record(self, identifier: str, look: int, judged: Comparison | FlatnessError) -> None:
        with self._database.write() as session:
            check = session.get(CheckRow, identifier)
            if check is None or (check.status, check.look) != ("running", look):
                return  # another thread or server was quicker
            if isinstance(judged, FlatnessError):
                check.error = judged.problem.model_dump()
                self._end(session, check, "failed")
            elif judged.verdict == "undecided" and look < len(_looks(check)):
                self._take(session, check, _looks(check)[look])
            else:
                check.result = judged.model_dump()
                self._end(session, check, "succeeded")

    def _take(self, session: Session, check: CheckRow, look: Look) -> None:
        def job_for(checkpoint: str) -> str:
            order = Order(check.project, checkpoint, check.dataset, check.dataset_sha256, look.settings, check.device)
            return self._queue.enqueue(session, order, Purpose.CHECK, was_admitted=look.number > 1).id

        check.look, check.candidate_job = look.number, job_for(check.checkpoint)
        check.baseline_job = check.baseline_checkpoint and job_for(check.baseline_checkpoint)

    def _end(self, session: Session, check: CheckRow, status: Status) -> None:
        check.status = status
        for job in _jobs(session, check):
            self._queue.release(session, job)
        self._queue.announce(session, check.id)


def _looks(check: CheckRow) -> list[Look]:
    settings, policy = ResolvedSettings.parse(check.settings), Policy.parse(check.policy)
    return plan_looks(settings, check.available, policy, has_baseline=check.baseline_checkpoint is not None)


def _jobs(session: Session, check: CheckRow) -> list[JobRow]:
    return [session.get_one(JobRow, job) for job in (check.candidate_job, check.baseline_job) if job]


def _shown(session: Session, check: CheckRow) -> Check:
    shown = Check.model_validate(check)
    if check.status == "running":
        jobs = _jobs(session, check)
        shown.progress = joint_progress([(job.status, job.progress) for job in jobs]).as_part(
            f"look {check.look}", 0, 1
        )
        if check.look == 1 and all(job.status != "running" for job in jobs):
            shown.status = "queued"
    return shown
