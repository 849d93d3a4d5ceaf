"""A database knows its folder and files, sessions are stored, a worker has a token, and contenders come later."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    _create("pairing")
    _create("files")
    op.execute(
        "INSERT INTO files (id, created) SELECT sha256, MIN(created) FROM (SELECT sha256, created FROM checkpoints "
        "UNION SELECT sha256, created FROM datasets UNION SELECT dataset_sha256, created FROM jobs) AS known "
        "GROUP BY sha256"
    )
    _create("sessions", _required("sha256", sa.String(), unique=True), _required("token", sa.String()))
    op.drop_table("workers")  # each one's next heartbeat brings its row back
    _create(
        "workers",
        *(_required(name, sa.String()) for name in ("project", "holder", "name", "device")),
        _required("confined", sa.Boolean()),
        sa.Column("engine", sa.String(), nullable=True),
        _required("seen", sa.DateTime()),
        sa.UniqueConstraint("holder", "name"),
    )
    op.add_column("studies", _required("awaits_contenders", sa.Boolean(), server_default=sa.false()))
    op.execute(
        "UPDATE studies SET awaits_contenders = TRUE WHERE NOT cancelled AND (open OR id IN (SELECT study FROM "
        "study_jobs JOIN jobs ON jobs.id = study_jobs.job WHERE status IN ('queued', 'running')))"
    )


def _required(name: str, kind: Any, **more: Any) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, **more)


def _create(name: str, *parts: Any) -> None:
    op.create_table(name, sa.Column("id", sa.String(), primary_key=True), _required("created", sa.DateTime()), *parts)
