"""Names such as `main` for the checkpoints that checks compare with. Only an explicit request moves one."""

from sqlalchemy import delete, func, select
from sqlalchemy.orm import Session

from app.checkpoints.service import checkpoint_row
from app.storage.database import Database
from app.storage.queries import Paging, of_project, page_of
from app.storage.tables import BaselineRow
from flatness.decisions.gate.local import unknown_baseline
from flatness.schema.service import Baseline, BaselineRequest, Page


class Baselines:
    def __init__(self, database: Database) -> None:
        self._database = database

    def move(self, project: str, name: str, request: BaselineRequest) -> Baseline:
        with self._database.write() as session:
            checkpoint, row = checkpoint_row(session, project, request.checkpoint), _newest(session, project, name)
            if row is None or (row.checkpoint, row.labels) != (request.checkpoint, request.labels):
                session.add(
                    row := BaselineRow(project=project, name=name, checkpoint_name=checkpoint.name, **dict(request))
                )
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


def baseline_row(session: Session, project: str, name: str) -> BaselineRow:
    if row := _newest(session, project, name):
        return row
    known = session.scalars(select(BaselineRow.name).filter_by(project=project).distinct())
    raise unknown_baseline(name, list(known), on_server=True)


def _newest(session: Session, project: str, name: str) -> BaselineRow | None:
    return session.scalar(of_project(BaselineRow, project, name=name).order_by(BaselineRow.id.desc()).limit(1))
