"""A baseline has several runs and an ε, a check has steps with any number of jobs, and a study has given entries."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("baselines", sa.Column("runs", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("baselines", sa.Column("epsilon", sa.JSON(), nullable=True))
    op.add_column("baselines", sa.Column("norm", sa.String(), nullable=False, server_default="linf"))
    op.create_table(
        "study_given",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("study", sa.String(), sa.ForeignKey("studies.id"), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("is_a_result", sa.Boolean(), nullable=False),
        sa.Column("entry", sa.JSON(), nullable=False),
        sa.UniqueConstraint("study", "name"),
    )
    op.add_column("checks", sa.Column("baseline_runs", sa.JSON(), nullable=False, server_default="[]"))
    op.add_column("checks", sa.Column("baseline_labels", sa.JSON(), nullable=False, server_default="{}"))
    op.alter_column("checks", "settings", new_column_name="step")
    links = op.create_table(
        "check_jobs",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("created", sa.DateTime(), nullable=False),
        sa.Column("check_id", sa.String(), sa.ForeignKey("checks.id"), nullable=False, index=True),
        sa.Column("place", sa.Integer(), nullable=False),
        sa.Column("job", sa.String(), sa.ForeignKey("jobs.id"), nullable=False, index=True),
    )
    _fill(links)
    op.drop_column("checks", "look")


def _fill(links: sa.Table) -> None:
    connection, tables = op.get_bind(), sa.MetaData()
    checks, moves, jobs = (sa.Table(name, tables, autoload_with=connection) for name in ("checks", "baselines", "jobs"))
    for move in connection.execute(sa.select(moves)).all():
        runs = [{"checkpoint": move.checkpoint, "name": move.checkpoint_name}]
        connection.execute(moves.update().filter_by(id=move.id).values(runs=runs))
    for check in connection.execute(sa.select(*(column for column in checks.c if column.name != "result"))).all():
        values = {"step": {"settings": check.step, "look": check.look}}
        if check.baseline_checkpoint:
            then = sa.select(moves).filter_by(project=check.project, name=check.baseline_name or "")
            then = then.filter_by(checkpoint=check.baseline_checkpoint).where(moves.c.created <= check.created)
            named = connection.execute(then.order_by(moves.c.id.desc())).first()
            job_name = connection.scalar(sa.select(jobs.c.checkpoint_name).filter_by(id=check.baseline_job))
            name = (named.checkpoint_name if named else job_name) or check.baseline_checkpoint[:12]
            runs = [{"checkpoint": check.baseline_checkpoint, "name": name}]
            values |= {"baseline_runs": runs, "baseline_labels": named.labels if named else {}}  # type: ignore[dict-item]
        connection.execute(checks.update().filter_by(id=check.id).values(values))
        for place, job in enumerate((check.candidate_job, check.baseline_job) if check.status == "running" else ()):
            if job:
                link = {"id": f"{check.id}-{place}", "created": check.created, "check_id": check.id}
                connection.execute(links.insert().values(**link, place=place, job=job))
