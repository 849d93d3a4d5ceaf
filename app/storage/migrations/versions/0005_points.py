"""A job may keep its adversarial images and its worst ν, as a file."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("jobs", sa.Column("keep_points", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("jobs", sa.Column("points_sha256", sa.String(), nullable=True))
    op.add_column("jobs", sa.Column("points_bytes", sa.BigInteger(), nullable=True))
    op.create_index("ix_jobs_points_sha256", "jobs", ["points_sha256"])
