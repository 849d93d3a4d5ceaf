"""Jobs as their owners see them."""

from collections.abc import Iterable, Mapping, Sequence

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from app.datasets.service import Datasets
from app.jobs.points import Points
from app.jobs.pool import why_waiting
from app.jobs.queue import Order, Purpose, Queue, is_wanted
from app.storage.database import Database
from app.storage.queries import Paging, find, in_use, no_result, of_project, page_of
from app.storage.tables import DetailRow, JobRow, Json
from flatness.errors import FlatnessError, ProblemDetails, cancelled
from flatness.schema.datasets import usual_epsilon
from flatness.schema.results import Measurement, Picture, Progress
from flatness.schema.service import UNFINISHED, Job, JobRequest, LandscapeRequest, Page, Status
from flatness.schema.settings import LandscapeSettings, Settings


class Jobs:
    def __init__(self, database: Database, queue: Queue, datasets: Datasets, points: Points) -> None:
        self._database, self._queue, self._datasets, self._points = database, queue, datasets, points

    def submit(self, request: JobRequest | LandscapeRequest, project: str) -> Job:
        dataset = self._datasets.get(project, request.dataset, request.split)
        asked = Settings.of(request) if isinstance(request, Settings) else LandscapeSettings.of(request)
        settings = asked.resolved(dataset.examples, usual_epsilon(dataset.name))
        keeps_points = isinstance(request, JobRequest) and request.keep_points
        order = Order(project, request.checkpoint, dataset.name, dataset.sha256, settings, request.device, keeps_points)
        with self._database.write() as session:
            if keeps_points:
                self._points.admit(session, order, dataset.shape)
            latest = session.scalar(select(func.max(JobRow.id))) or ""
            (job,) = self._queue.enqueue(session, [order], Purpose.JOB)
            return _shown(session, job).model_copy(update={"repeated": job.id <= latest})

    def get(self, project: str, identifier: str) -> Job:
        with self._database.read() as session:
            return _shown(session, find(session, JobRow, project, identifier))

    def named(self, project: str, identifiers: Sequence[str]) -> dict[str, Job]:
        """By their files' names, with the start of the hash, or else the end of the job's id, where those are equal."""
        jobs = [self.get(project, identifier) for identifier in dict.fromkeys(identifiers)]

        def name_of(job: Job) -> str:
            namesakes = [each.checkpoint for each in jobs if each.checkpoint_name == job.checkpoint_name]
            mark = job.checkpoint[:8] if namesakes.count(job.checkpoint) == 1 else f"job {job.id[-6:]}"
            return job.checkpoint_name + f" ({mark})" * (len(namesakes) > 1)

        return {name_of(job): job for job in jobs}

    def pictures(self, job: Job) -> Sequence[Picture]:
        with self._database.read() as session:
            return [Picture(**each) for each in session.scalar(select(DetailRow.pictures).filter_by(id=job.id)) or ()]

    def list(
        self, project: str, paging: Paging, status: Status | None = None, checkpoint: str | None = None
    ) -> Page[Job]:
        with self._database.read() as session:
            query = of_project(JobRow, project, status=status, checkpoint=checkpoint)
            return page_of(session, query, paging, Job.model_validate)

    def cancel(self, project: str, identifier: str) -> Job:
        with self._database.write() as session:
            job = find(session, JobRow, project, identifier)
            if job.status in UNFINISHED:
                self._queue.withdraw(session, job)
            return Job.model_validate(job)

    def delete(self, project: str, identifier: str) -> None:
        with self._database.write() as session:
            job = find(session, JobRow, project, identifier)
            if job.status in UNFINISHED or is_wanted(session, job, by_any_study=True):
                raise in_use("The job has not ended, or a study or a running check needs it. End or delete that first.")
            session.execute(delete(DetailRow).filter_by(id=job.id))
            session.delete(job)


def _shown(session: Session, job: JobRow) -> Job:
    shown = Job.model_validate(job)
    shown.waiting = why_waiting(session, JobRow.id, JobRow.id == job.id) if job.status == "queued" else None
    return shown


def measurement_of(session: Session, job: JobRow) -> Measurement:
    details = session.get(DetailRow, job.id)
    if details is None or job.result is None:
        raise no_result(f"The job is a {job.kind} job that is {job.status}")
    return Measurement(**job.result, per_example=details.per_example, pictures=details.pictures)


def failure_of(job: JobRow) -> FlatnessError | None:
    if job.status == "cancelled":
        return cancelled(job.id)
    return FlatnessError.from_problem(ProblemDetails.model_validate(job.error)) if job.error else None


def joint_progress(counts: Mapping[str, int], progresses: Iterable[Json | None]) -> Progress:
    """Of equally long jobs, counted by status. `progresses` are those of the running ones."""
    running, total = [Progress(**each) for each in progresses if each], sum(counts.values())
    ended = sum(count for status, count in counts.items() if status not in UNFINISHED)
    fraction = min((ended + sum(each.fraction for each in running)) / total, 1) if total else 0
    lengths = [each.seconds_left / (1 - each.fraction) for each in running if each.seconds_left and each.fraction < 1]
    left = sum(lengths) / len(lengths) ** 2 * total * (1 - fraction) if lengths else None
    return Progress(stage=f"{ended} of {total} measurements", fraction=fraction, seconds_left=left)
