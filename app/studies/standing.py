"""How a study stands, from counts alone. Its result takes far longer to make."""

from collections import Counter
from typing import Any, NamedTuple

from sqlalchemy import func, select
from sqlalchemy.orm import Session

from app.jobs.pool import why_waiting
from app.jobs.service import failure_of, joint_progress
from app.storage.tables import JobRow, StudyGivenRow, StudyJobRow, StudyRow
from app.studies.roster import shown_names
from flatness.decisions.studies.members import each_failed
from flatness.errors import FlatnessError, ProblemDetails
from flatness.schema.service import UNFINISHED, Status, Study


class Standing(NamedTuple):
    study: Study
    version: object  # changes whenever the result may have


def standing_of(session: Session, study: StudyRow) -> Standing:
    def linked(*columns: Any) -> Any:
        return select(*columns).select_from(StudyJobRow).filter_by(study=study.id).join(JobRow)

    kinds = StudyJobRow.part, JobRow.status
    groups = session.execute(linked(*kinds, func.count(), func.max(StudyJobRow.id)).group_by(*kinds)).all()
    given = session.execute(select(func.count(), func.max(StudyGivenRow.id)).filter_by(study=study.id)).one()
    parts, statuses = Counter[str](), Counter[str]()
    for part, job_status, count, _ in groups:
        parts[part] += count
        statuses[job_status] += count
    status: Status = "succeeded"
    error = None
    if study.cancelled:
        status = "cancelled"
    elif study.open or study.awaits_contenders or not statuses.keys().isdisjoint(UNFINISHED):
        status = "queued" if statuses.keys() == {"queued"} else "running"
    elif statuses.keys() != {"succeeded"} and (error := _total_failure(session, study, parts["test"])):
        status = "failed"
    running = session.scalars(linked(JobRow.progress).where(JobRow.status == "running")) if statuses["running"] else ()
    progress = joint_progress(statuses, running)
    # Any checkpoint may need held-out examples. Once the contenders are known, the others' share counts as done.
    if most := parts["test"] * len(study.parts):
        spared = most - parts.total() if "held_out" in parts else 0
        progress.fraction = (progress.fraction * parts.total() + spared) / most
    if status in ("succeeded", "failed"):
        progress.fraction = 1
    is_stalled = status in UNFINISHED and statuses["queued"] and not statuses["running"]
    shown = Study(
        **{name: getattr(study, name) for name in ("id", "created", "name", "dataset", "open")},
        train_dataset=study.parts.get("train", {}).get("dataset"),
        train_split=study.parts["train"].get("split", "train") if "train" in study.parts else None,
        settings=study.parts.get("test", {}).get("settings"),
        status=status,
        error=error.problem if error else None,
        checkpoints=parts["test"] + given[0],
        progress=progress,
        waiting=why_waiting(session, StudyJobRow.job, StudyJobRow.study == study.id) if is_stalled else None,
    )
    ended = sorted(tuple(group) for group in groups if group[1] not in UNFINISHED)
    return Standing(shown, (shown.is_finished, study.cancelled, sorted(parts.items()), ended, tuple(given)))


def _total_failure(session: Session, study: StudyRow, with_jobs: int) -> FlatnessError | None:
    lost = (
        select(StudyJobRow.name, JobRow.id).filter_by(study=study.id).join(JobRow).where(JobRow.status != "succeeded")
    )
    jobs: dict[str, str] = dict(session.execute(lost.order_by(StudyJobRow.id)).all())
    given = session.scalars(select(StudyGivenRow).filter_by(study=study.id).order_by(StudyGivenRow.id)).all()
    if len(jobs) < with_jobs or any(row.is_a_result for row in given):
        return None
    if not (names := shown_names([*jobs, *(row.name for row in given)])):
        return FlatnessError("invalid_request", "The study was closed before it got a checkpoint.")
    key, name = next(iter(names.items()))
    first = failure_of(session.get_one(JobRow, jobs[key])) if jobs else None
    return each_failed(name, first or FlatnessError.from_problem(ProblemDetails(**given[0].entry["error"])), len(names))
