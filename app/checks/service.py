"""A check is a series of steps. Each is a job per order, so a baseline's stored results serve every later check."""

from collections import Counter
from collections.abc import Sequence
from itertools import permutations
from typing import get_args

from sqlalchemy import ColumnElement, delete, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.checks.baselines import given_as, keep_epsilon
from app.datasets.service import Datasets
from app.jobs.pool import live_workers, served_on, why_waiting
from app.jobs.queue import Order, Purpose, Queue, checks_of, loosen
from app.jobs.service import failure_of, joint_progress, measurement_of
from app.storage.database import Database
from app.storage.queries import Paging, find, in_use, of_project, page_of, repeated
from app.storage.tables import CheckJobRow, CheckRow, JobRow
from flatness.decisions.gate.runs import sides_of, with_kept_threat
from flatness.decisions.gate.steps import Gate, Step
from flatness.errors import FlatnessError, named
from flatness.schema.checks import Comparison, Policy, Sides
from flatness.schema.datasets import usual_epsilon
from flatness.schema.leases import DeviceKind
from flatness.schema.service import UNFINISHED, Check, CheckRequest, Page, Status
from flatness.schema.settings import Settings


class Checks:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets) -> None:
        self._database, self._queue, self._datasets = database, queue, datasets

    def submit(self, request: CheckRequest, project: str, idempotency_key: str | None) -> Check:
        dataset = self._datasets.get(project, request.dataset, request.split)
        with self._database.write() as session:
            check, key = repeated(session, CheckRow, project, idempotency_key, request)
            if check is None:
                given = [given_as(session, project, each) for each in request.baseline]
                sides = Sides(**sides_of(given))
                upload = checkpoint_row(session, project, request.checkpoint)
                check = CheckRow(
                    project=project,
                    checkpoint=request.checkpoint,
                    checkpoint_name=request.checkpoint_name or upload.name,
                    baseline_checkpoint=next((run.checkpoint for run in sides.baseline_runs), None),
                    **sides.model_dump(exclude={"checkpoint_name"}),
                    dataset=dataset.name,
                    dataset_sha256=dataset.sha256,
                    available=dataset.examples,
                    device=request.device,
                    policy=request.policy.model_dump(),
                    labels=request.labels,
                    idempotency_key=key,
                )
                asked = with_kept_threat(Settings.of(request), given, has_norm="norm" in request.model_fields_set)
                settings = asked.resolved(dataset.examples, usual_epsilon(dataset.name))
                self._queue.require_modest(_gate(check).looks(settings)[-1].settings)
                self._take(session, check, _gate(check).first(settings))
        self.advance()
        return self.get(project, check.id)

    def advance(self) -> None:
        """Judge every step whose jobs have ended. Any server may call this at any time."""
        while due := self._due():
            for check in due:
                self._record(check.id, *self._judged(check))

    def follow(self, session: Session, job: JobRow) -> None:
        """`job` has started. Its checks that had no kind of device now have that one, for all sides."""
        for check in session.scalars(checks_of(job).filter_by(device_kind=None)).all():
            check.device_kind = job.device_kind
            self._take(session, check, _step(check))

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
                self._take(session, check, Step(settings=_step(check).settings, look=min(_step(check).look, 1)))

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
        """Those whose jobs have all succeeded, or of which one never will."""

        def has_a_job(*statuses: str) -> ColumnElement[bool]:
            return CheckRow.id.in_(select(CheckJobRow.check_id).join(JobRow).where(JobRow.status.in_(statuses)))

        with self._database.read() as session:
            running = select(CheckRow).filter_by(status="running")
            return session.scalars(running.where(~has_a_job(*UNFINISHED) | has_a_job("failed", "cancelled"))).all()

    def _judged(self, due: CheckRow) -> tuple[Sequence[str], Comparison | Step | FlatnessError | None]:
        """The jobs that were judged, and what follows from them. None if the check has moved on meanwhile."""
        with self._database.read() as session:
            check = session.get(CheckRow, due.id)
            jobs = _jobs(session, check) if check else []
            return [job.id for job in jobs], _outcome(session, check, jobs) if check and jobs else None

    def _record(self, identifier: str, jobs: Sequence[str], judged: Comparison | Step | FlatnessError | None) -> None:
        with self._database.write() as session:
            check = session.get(CheckRow, identifier)
            if check is None or judged is None or [job.id for job in _jobs(session, check)] != jobs:
                return  # another thread or server was quicker
            if isinstance(judged, FlatnessError):
                check.error = judged.problem.model_dump()
                self._end(session, check, "failed")
            elif isinstance(judged, Step):
                if _step(check).settings.auto_epsilon:
                    keep_epsilon(session, check, judged.settings)
                self._take(session, check, judged)
            else:
                check.result = judged.model_dump()
                self._end(session, check, "succeeded")

    def _take(self, session: Session, check: CheckRow, step: Step) -> None:
        """Put the jobs of `step`, on one kind of device, in place of the check's present ones."""
        before, orders = _jobs(session, check), _gate(check).orders(step)
        checkpoints = [check.checkpoint, *(run["checkpoint"] for run in check.baseline_runs)]
        same = check.dataset, check.dataset_sha256
        wanted = [Order(check.project, checkpoints[side], *same, settings, check.device) for side, settings in orders]
        jobs = self._queue.enqueue(session, wanted, Purpose.CHECK, check.device_kind, was_admitted=bool(before))
        check.step, check.candidate_job = step.model_dump(), jobs[0].id
        check.baseline_job = next((job.id for job, order in zip(jobs, orders, strict=True) if order.side), None)
        session.add(check)
        session.flush()
        self._link(session, check, jobs)
        # A job that is stored or under way decides the kind. The baseline's goes first, as it serves many checks.
        if check.device_kind is None and (kinds := [job.device_kind for job in jobs if job.device_kind]):
            check.device_kind = kinds[-1]
            self._take(session, check, step)

    def _link(self, session: Session, check: CheckRow, jobs: Sequence[JobRow]) -> None:
        before = _jobs(session, check)
        session.execute(delete(CheckJobRow).filter_by(check_id=check.id))
        session.add_all(CheckJobRow(check_id=check.id, place=place, job=job.id) for place, job in enumerate(jobs))
        self._queue.release(session, [job.id for job in before])

    def _end(self, session: Session, check: CheckRow, status: Status) -> None:
        check.status = status
        self._link(session, check, ())
        self._queue.announce(session, check.id)


def _gate(check: CheckRow) -> Gate:
    return Gate(Policy.parse(check.policy), check.available, [run["name"] for run in check.baseline_runs])


def _step(check: CheckRow) -> Step:
    return Step.parse(check.step)


def _jobs(session: Session, check: CheckRow) -> Sequence[JobRow]:
    linked = select(JobRow).join(CheckJobRow).where(CheckJobRow.check_id == check.id)
    return session.scalars(linked.order_by(CheckJobRow.place)).all()


def _outcome(session: Session, check: CheckRow, jobs: Sequence[JobRow]) -> Comparison | Step | FlatnessError | None:
    try:
        gate, step = _gate(check), _step(check)
        for job, (side, _) in zip(jobs, gate.orders(step), strict=True):
            if error := failure_of(job):
                return gate.despite(step, side, error)
        if any(job.status in UNFINISHED for job in jobs):
            return None
        return gate.after(step, [measurement_of(session, job) for job in jobs])
    except (FlatnessError, ValueError, LookupError, TypeError) as error:  # one bad result must not stop the rest
        return named(error)


def _stranded(session: Session) -> dict[CheckRow, DeviceKind]:
    """Checks with a queued job that only workers of the other kind could run, and that kind."""
    workers = live_workers(session)
    waiting = select(CheckRow).filter_by(status="running", device="any")
    waiting = waiting.join(CheckJobRow).join(JobRow).where(JobRow.status == "queued")
    return {
        check: other
        for kind, other in permutations(get_args(DeviceKind))
        for check in session.scalars(
            waiting.where(CheckRow.device_kind == kind, ~served_on(workers, kind), served_on(workers, other))
        )
    }


def _shown(session: Session, check: CheckRow) -> Check:
    stored = {name: getattr(check, name) for name in Check.model_fields if hasattr(check, name)}
    shown = Check(**stored, look=check.step["look"], settings=check.step["settings"])
    if shown.result:
        shown.result = shown.result.model_copy(update={name: getattr(shown, name) for name in Sides.model_fields})
    if check.status == "running":
        gate, step, jobs = _gate(check), _step(check), _jobs(session, check)
        progress = joint_progress(
            Counter(job.status for job in jobs), (job.progress for job in jobs if job.status == "running")
        )
        shown.progress = progress.as_part(gate.name_of(step), 0, 1)
        if step == gate.first(step.settings) and all(job.status != "running" for job in jobs):
            shown.status = "queued"
        shown.waiting = why_waiting(session, CheckJobRow.job, CheckJobRow.check_id == check.id)
    return shown
