"""Names such as `main` for the checkpoints that checks compare with. Only an explicit request moves one."""

import re

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.storage.database import Database
from app.storage.queries import Paging, of_project, page_of
from app.storage.tables import BaselineRow, CheckRow
from flatness.decisions.gate.local import unknown_baseline
from flatness.decisions.gate.runs import awaits_epsilon, distinct, run_of
from flatness.schema.checks import Run
from flatness.schema.service import Baseline, BaselineRequest, Page
from flatness.schema.settings import ResolvedSettings


class Baselines:
    def __init__(self, database: Database) -> None:
        self._database = database

    def move(self, project: str, name: str, request: BaselineRequest) -> Baseline:
        with self._database.write() as session:
            runs = distinct(uploaded_run(session, project, each) for each in request.checkpoint)
            row = _newest(session, project, name)
            fields = request.after(Baseline.model_validate(row) if row else None) | {
                "runs": [dict(run) for run in runs]
            }
            if row is None or any(getattr(row, field) != value for field, value in fields.items()):
                first = {"checkpoint": runs[0].checkpoint, "checkpoint_name": runs[0].name}
                session.add(row := BaselineRow(project=project, name=name, **first, **fields))
        return Baseline.model_validate(row)

    def get(self, project: str, name: str) -> Baseline:
        with self._database.read() as session:
            return Baseline.model_validate(baseline_row(session, project, name))

    def list(self, project: str, paging: Paging) -> Page[Baseline]:
        newest = select(func.max(BaselineRow.id)).filter_by(project=project).group_by(BaselineRow.name)
        with self._database.read() as session:
            query = of_project(BaselineRow, project).where(BaselineRow.id.in_(newest))
            return page_of(session, query, paging, Baseline.model_validate)

    def history(self, project: str, name: str, paging: Paging) -> Page[Baseline]:
        with self._database.read() as session:
            baseline_row(session, project, name)
            return page_of(session, of_project(BaselineRow, project, name=name), paging, Baseline.model_validate)

    def delete(self, project: str, name: str) -> None:
        with self._database.write() as session:
            baseline_row(session, project, name)
            session.execute(delete(BaselineRow).filter_by(project=project, name=name))


def given_as(session: Session, project: str, reference: str | Run) -> Run | Baseline:
    """What a check's request names as its baseline, or as a part of it."""
    if isinstance(reference, Run) or re.fullmatch("[0-9a-f]{64}", reference):
        return uploaded_run(session, project, reference)
    return Baseline.model_validate(baseline_row(session, project, reference))


def keep_epsilon(session: Session, check: CheckRow, found: ResolvedSettings) -> None:
    """A baseline whose ε is auto gets the number that its first check finds."""
    row = _newest(session, check.project, check.baseline_name or "")
    if row and awaits_epsilon(Baseline.model_validate(row), [*map(Run.parse, check.baseline_runs)], found.norm):
        row.epsilon = found.epsilon


def uploaded_run(session: Session, project: str, reference: str | Run) -> Run:
    run = reference if isinstance(reference, Run) else Run(checkpoint=reference)
    upload = checkpoint_row(session, project, run.checkpoint)
    return run_of(run.checkpoint, run.name or upload.name)


def baseline_row(session: Session, project: str, name: str) -> BaselineRow:
    if row := _newest(session, project, name):
        return row
    known = session.scalars(select(BaselineRow.name).filter_by(project=project).distinct())
    raise unknown_baseline(name, list(known), on_server=True)


def _newest(session: Session, project: str, name: str) -> BaselineRow | None:
    return session.scalar(of_project(BaselineRow, project, name=name).order_by(BaselineRow.id.desc()).limit(1))
