"""Prometheus metrics. Those of jobs and workers come from the database, so every server gives the same."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector
from sqlalchemy import func, select
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.services import Services
from app.storage.tables import JobRow, now
from flatness.schema.service import Status


class State(Collector):
    def __init__(self, services: Services, project: str | None = None) -> None:
        self._services, self._project = services, project

    def collect(self) -> Iterator[GaugeMetricFamily]:
        own = {"project": self._project} if self._project else {}
        with self._services.database.read() as session:
            counts: dict[str, int] = dict(
                session.execute(select(JobRow.status, func.count()).filter_by(**own).group_by(JobRow.status)).all()
            )
            oldest = session.scalar(select(func.min(JobRow.created)).filter_by(status="queued", **own))
        jobs = GaugeMetricFamily("flatness_jobs", "Stored jobs.", labels=["status"])
        for status in get_args(Status):
            jobs.add_metric([status], counts.get(status, 0))
        workers = GaugeMetricFamily("flatness_workers", "Live workers.", labels=["device", "state"])
        kinds = Counter(
            (each.device, "busy" if each.busy else "idle") for each in self._services.leases.workers(self._project)
        )
        for labels, count in kinds.items():
            workers.add_metric(labels, count)
        waited = (now() - oldest).total_seconds() if oldest else 0
        yield from (
            jobs,
            workers,
            GaugeMetricFamily("flatness_queue_wait_seconds", "Of the oldest queued job.", waited),
        )


def registry_for(services: Services) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(State(services))
    ProcessCollector(registry=registry)
    return registry


class RequestTimer:
    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        self._seconds = Histogram(
            "flatness_request_seconds", "Until the answer starts.", ["route", "status"], registry=registry
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.monotonic()

        async def timed(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = getattr(scope.get("route"), "name", "none")
                self._seconds.labels(route, message["status"]).observe(time.monotonic() - started)
            await send(message)

        await self._app(scope, receive, timed)
