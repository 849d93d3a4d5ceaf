"""The kind of device that a job or a check is bound to, and the engine that a worker runs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("workers", sa.Column("engine", sa.String(), nullable=True))
    for table in ("jobs", "checks"):
        op.add_column(table, sa.Column("device_kind", sa.String(), nullable=True))
        op.execute(f"UPDATE {table} SET device_kind = 'cuda' WHERE device = 'gpu'")
