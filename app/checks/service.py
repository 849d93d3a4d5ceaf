"""A check is a series of looks. Each is a job per model, so a baseline's stored results serve every later check."""

import re
from collections.abc import Sequence
from itertools import permutations
from typing import get_args

from sqlalchemy import or_, select
from sqlalchemy.orm import Session, aliased

from app.checkpoints.service import checkpoint_row
from app.checks.baselines import baseline_row
from app.datasets.service import Datasets
from app.jobs.pool import live_workers, served_on
from app.jobs.queue import Order, Purpose, Queue, checks_of, loosen
from app.jobs.service import failure_of, joint_progress, measurement_of
from app.storage.database import Database
from app.storage.queries import Paging, find, in_use, of_project, page_of, repeated
from app.storage.tables import CheckRow, JobRow
from flatness.decisions.fingerprint import retake_settings
from flatness.decisions.gate.comparison import compare, is_decisive
from flatness.decisions.gate.looks import Look, plan_looks
from flatness.errors import FlatnessError, named
from flatness.schema.checks import Comparison, Policy
from flatness.schema.datasets import usual_epsilon
from flatness.schema.leases import DeviceKind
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
                self._take(session, check, _looks(check)[0].number)
        self.advance()
        return self.get(project, check.id)

    def advance(self) -> None:
        """Judge every look whose jobs have ended. Any server may call this at any time."""
        while due := self._due():
            for check in due:
                self._record(check, self._judged(check))

    def follow(self, session: Session, job: JobRow) -> None:
        """`job` has started. Its checks that had no kind of device now have that one, for both sides."""
        for check in session.scalars(checks_of(job).filter_by(device_kind=None)).all():
            check.device_kind = job.device_kind
            self._take(session, check, check.look)

    def move_stranded(self) -> None:
        """A check that waits for a kind of worker that has gone starts again, on the kind that is there."""
        with self._database.read() as session:
            if not _stranded(session):
                return
        with self._database.write() as session:
            stranded = _stranded(session)
            for check, kind in stranded.items():
                check.device_kind = kind
            for check in stranded:
                # Its queued jobs move too: they keep their place, and are not made a second time.
                for job in _jobs(session, check):
                    if job.status == "queued":
                        loosen(session, job)
                self._take(session, check, min(check.look, 1))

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

    def _judged(self, check: CheckRow) -> Comparison | ResolvedSettings | FlatnessError:
        """The verdict on the look, or the settings to take it again with."""
        with self._database.read() as session:
            candidate, *baseline = _jobs(session, check)
            if error := failure_of(candidate):
                return error
            if baseline and (error := failure_of(baseline[0])):
                return error.about("The baseline")
            try:
                pair = measurement_of(session, candidate), measurement_of(session, baseline[0]) if baseline else None
                again = retake_settings(ResolvedSettings.parse(check.settings), *pair)
                return again or compare(*pair, Policy.parse(check.policy), _look(check, check.look))
            except (
                FlatnessError,
                ValueError,
                LookupError,
                TypeError,
            ) as error:  # one bad result must not stop the rest
                return named(error)

    def _record(self, due: CheckRow, judged: Comparison | ResolvedSettings | FlatnessError) -> None:
        with self._database.write() as session:
            check = session.get(CheckRow, due.id)
            if check is None or check.status != "running" or _sides(check) != _sides(due):
                return  # another thread or server was quicker
            if isinstance(judged, FlatnessError):
                check.error = judged.problem.model_dump()
                self._end(session, check, "failed")
            elif isinstance(judged, ResolvedSettings):
                check.settings = judged.model_dump()
                self._take(session, check, check.look)
            elif not is_decisive(judged) and check.look < _looks(check)[-1].number:
                self._take(session, check, check.look + 1)
            else:
                check.result = judged.model_dump()
                self._end(session, check, "succeeded")

    def _take(self, session: Session, check: CheckRow, look: int) -> None:
        """Put the jobs of `look`, on one kind of device, in place of the check's present ones."""
        settings, before = _look(check, look).settings, _jobs(session, check)

        def job_for(checkpoint: str) -> str:
            order = Order(check.project, checkpoint, check.dataset, check.dataset_sha256, settings, check.device)
            return self._queue.enqueue(session, order, Purpose.CHECK, check.device_kind, was_admitted=bool(before)).id

        check.look, check.candidate_job = look, job_for(check.checkpoint)
        check.baseline_job = check.baseline_checkpoint and job_for(check.baseline_checkpoint)
        session.add(check)
        for job in before:
            self._queue.release(session, job)
        # A job that is stored or under way decides the kind. The baseline's goes first, as it serves many checks.
        if check.device_kind is None and (kinds := [j.device_kind for j in _jobs(session, check) if j.device_kind]):
            check.device_kind = kinds[-1]
            self._take(session, check, look)

    def _end(self, session: Session, check: CheckRow, status: Status) -> None:
        check.status = status
        for job in _jobs(session, check):
            self._queue.release(session, job)
        self._queue.announce(session, check.id)


def _looks(check: CheckRow) -> list[Look]:
    settings, policy = ResolvedSettings.parse(check.settings), Policy.parse(check.policy)
    return plan_looks(settings, check.available, policy, has_baseline=check.baseline_checkpoint is not None)


def _look(check: CheckRow, number: int) -> Look:
    return {look.number: look for look in _looks(check)}[number]


def _sides(check: CheckRow) -> list[str]:
    return [job for job in (check.candidate_job, check.baseline_job) if job]


def _jobs(session: Session, check: CheckRow) -> list[JobRow]:
    return [session.get_one(JobRow, job) for job in _sides(check)]


def _stranded(session: Session) -> dict[CheckRow, DeviceKind]:
    """Checks with a queued job that only workers of the other kind could run, and that kind."""
    workers = live_workers(session)
    waiting = select(CheckRow).filter_by(status="running", device="any")
    waiting = waiting.join(JobRow, JobRow.id.in_([CheckRow.candidate_job, CheckRow.baseline_job]))
    waiting = waiting.where(JobRow.status == "queued")
    return {
        check: other
        for kind, other in permutations(get_args(DeviceKind))
        for check in session.scalars(
            waiting.where(CheckRow.device_kind == kind, ~served_on(workers, kind), served_on(workers, other))
        )
    }


def _shown(session: Session, check: CheckRow) -> Check:
    shown = Check.model_validate(check)
    if check.status == "running":
        jobs = _jobs(session, check)
        progress = joint_progress([(job.status, job.progress) for job in jobs])
        shown.progress = progress.as_part(_look(check, check.look).name, 0, 1)
        if check.look == _looks(check)[0].number and all(job.status != "running" for job in jobs):
            shown.status = "queued"
    return shown
