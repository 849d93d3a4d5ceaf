"""The database's tables. A change here needs a migration in `migrations/versions`; a test compares the two."""

import secrets
import time
from datetime import UTC, datetime
from typing import Any, ClassVar

from sqlalchemy import (
    JSON,
    BigInteger,
    DateTime,
    Dialect,
    ForeignKey,
    Index,
    String,
    TypeDecorator,
    UniqueConstraint,
    false,
    func,
    select,
)
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from flatness.schema.leases import DeviceKind

Json = dict[str, Any]


def now() -> datetime:
    return datetime.now(UTC)


class Moment(TypeDecorator[datetime]):
    """Stored as UTC without a zone, which SQLite would drop anyway."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Row(DeclarativeBase):
    type_annotation_map: ClassVar = {datetime: Moment, Json: JSON(none_as_null=True), DeviceKind: String}

    id: Mapped[str] = mapped_column(primary_key=True, sort_order=-1)
    created: Mapped[datetime] = mapped_column(default=now, sort_order=-1)


def give_ids(session: Session, *_: object) -> None:
    """Ids order queues, listings and a baseline's moves. Each is above all before it, whatever the clock has done."""
    latest: dict[type[Row], int] = {}
    for row in (row for row in session.new if row.id is None):
        if (table := type(row)) not in latest:
            latest[table] = int((session.scalar(select(func.max(table.id))) or "0")[:14], 16)
        latest[table] = max(time.time_ns() // 1000, latest[table] + 1)
        row.id = f"{latest[table]:014x}{secrets.token_hex(5)}"


class PairingRow(Row):
    """The one row. Its id is also in the data folder."""

    __tablename__ = "pairing"


class FileRow(Row):
    """A file that this database has put into the data folder, under its hash. It removes no other."""

    __tablename__ = "files"


class SessionRow(Row):
    __tablename__ = "sessions"

    sha256: Mapped[str] = mapped_column(unique=True)
    token: Mapped[str]  # its id


class Owned(Row):
    __abstract__ = True

    project: Mapped[str]


class TokenRow(Owned):
    __tablename__ = "tokens"

    name: Mapped[str]
    role: Mapped[str]
    sha256: Mapped[str] = mapped_column(unique=True)
    revoked: Mapped[datetime | None]


class CheckpointRow(Owned):
    __tablename__ = "checkpoints"
    __table_args__ = (UniqueConstraint("sha256", "project"),)

    sha256: Mapped[str]
    name: Mapped[str]
    size: Mapped[int] = mapped_column(BigInteger)
    format: Mapped[str]
    by_admin: Mapped[bool]
    used: Mapped[datetime] = mapped_column(default=now)


class DatasetRow(Owned):
    __tablename__ = "datasets"
    __table_args__ = (UniqueConstraint("project", "key", "split"),)

    name: Mapped[str]
    key: Mapped[str]  # the same for each spelling of the name
    split: Mapped[str]
    sha256: Mapped[str]
    contents: Mapped[Json]


class JobRow(Owned):
    __tablename__ = "jobs"
    __table_args__ = (
        UniqueConstraint("project", "fingerprint"),
        Index("jobs_by_project", "project", "id"),
        Index("jobs_by_turn", "project", "started"),
        Index("jobs_in_queue", "status", "project", "priority", "id"),
    )

    kind: Mapped[str]
    settings: Mapped[Json]
    checkpoint: Mapped[str] = mapped_column(index=True)
    checkpoint_name: Mapped[str]
    dataset: Mapped[str]
    dataset_sha256: Mapped[str]
    device: Mapped[str]  # as it was asked for
    device_kind: Mapped[DeviceKind | None]  # that it is bound to: by that request, by a check, or by its worker
    by_admin: Mapped[bool]
    # An identical request gets this job. One that fails or is cancelled gives its fingerprint up.
    fingerprint: Mapped[str | None]
    submitted_directly: Mapped[bool]  # and not only for a check or a study
    priority: Mapped[int]
    status: Mapped[str] = mapped_column(default="queued")
    attempt: Mapped[int] = mapped_column(default=0)
    crashes: Mapped[int] = mapped_column(default=0)
    lapses: Mapped[int] = mapped_column(default=0)
    worker: Mapped[str | None]
    holder: Mapped[str | None]  # the id of the worker's token
    lease_ends: Mapped[datetime | None]
    started: Mapped[datetime | None]
    finished: Mapped[datetime | None]
    progress: Mapped[Json | None]
    error: Mapped[Json | None]
    result: Mapped[Json | None]
    keep_points: Mapped[bool] = mapped_column(server_default=false())
    # Their file, from when an attempt has sent it. Only a job that has succeeded keeps it beyond that attempt.
    points_sha256: Mapped[str | None] = mapped_column(index=True)
    points_bytes: Mapped[int | None] = mapped_column(BigInteger)

    def drop_points(self) -> None:
        """The next sweep takes their file. An identical request no longer gets a finished job that has lost them."""
        self.points_sha256 = self.points_bytes = None
        if self.keep_points and self.status == "succeeded":
            self.fingerprint = None


class DetailRow(Row):
    """The bulky parts of a measurement, under its job's id."""

    __tablename__ = "details"

    per_example: Mapped[Json]
    pictures: Mapped[list[Json]] = mapped_column(JSON)


class WorkerRow(Owned):
    __tablename__ = "workers"
    __table_args__ = (UniqueConstraint("holder", "name"),)

    holder: Mapped[str]  # the id of its token
    name: Mapped[str]
    device: Mapped[str]
    confined: Mapped[bool]
    engine: Mapped[str | None]
    seen: Mapped[datetime]


class BaselineRow(Owned):
    """One move of a name. The newest is where it points."""

    __tablename__ = "baselines"
    __table_args__ = (Index("baselines_by_name", "project", "name", "id"),)

    name: Mapped[str]
    checkpoint: Mapped[str]  # of its first run
    checkpoint_name: Mapped[str]
    runs: Mapped[list[Json]] = mapped_column(JSON, server_default="[]")
    labels: Mapped[Json]
    epsilon: Mapped[float | str | None] = mapped_column(JSON(none_as_null=True))
    norm: Mapped[str] = mapped_column(server_default="linf")


class CheckRow(Owned):
    __tablename__ = "checks"
    __table_args__ = (UniqueConstraint("project", "idempotency_key"), Index("checks_by_project", "project", "id"))

    checkpoint: Mapped[str]
    checkpoint_name: Mapped[str]
    baseline_checkpoint: Mapped[str | None]  # of its first run
    baseline_name: Mapped[str | None]
    baseline_runs: Mapped[list[Json]] = mapped_column(JSON, server_default="[]")
    baseline_labels: Mapped[Json] = mapped_column(server_default="{}")
    dataset: Mapped[str]
    dataset_sha256: Mapped[str]
    available: Mapped[int]  # examples in the split
    device: Mapped[str]
    device_kind: Mapped[DeviceKind | None]  # of all its jobs, from when the first has one
    policy: Mapped[Json]
    labels: Mapped[Json]
    idempotency_key: Mapped[str | None]
    status: Mapped[str] = mapped_column(default="running", index=True)
    step: Mapped[Json]
    candidate_job: Mapped[str]
    baseline_job: Mapped[str | None]  # of its first run
    error: Mapped[Json | None]
    result: Mapped[Json | None]


class CheckJobRow(Row):
    """One order of a running check's present step."""

    __tablename__ = "check_jobs"

    check_id: Mapped[str] = mapped_column(ForeignKey("checks.id"), index=True)
    place: Mapped[int]
    job: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)


class StudyRow(Owned):
    __tablename__ = "studies"
    __table_args__ = (UniqueConstraint("project", "idempotency_key"),)

    name: Mapped[str]
    dataset: Mapped[str]
    device: Mapped[str]
    parts: Mapped[Json]  # by part: its dataset, that file's hash, and the settings
    idempotency_key: Mapped[str | None]
    open: Mapped[bool]
    cancelled: Mapped[bool] = mapped_column(default=False)
    awaits_contenders: Mapped[bool] = mapped_column(server_default=false())  # for held-out examples


class StudyGivenRow(Row):
    """An entry with no job: a result that was measured elsewhere, or a file that was refused at upload."""

    __tablename__ = "study_given"
    __table_args__ = (UniqueConstraint("study", "name"),)

    study: Mapped[str] = mapped_column(ForeignKey("studies.id"))
    name: Mapped[str]
    is_a_result: Mapped[bool]
    entry: Mapped[Json] = mapped_column(deferred=True)


class StudyJobRow(Row):
    """One part of one checkpoint of a study."""

    __tablename__ = "study_jobs"
    __table_args__ = (UniqueConstraint("study", "name", "part"),)

    study: Mapped[str] = mapped_column(ForeignKey("studies.id"))
    name: Mapped[str]
    labels: Mapped[Json]
    part: Mapped[str]
    job: Mapped[str] = mapped_column(ForeignKey("jobs.id"), index=True)
