from collections.abc import Callable
from datetime import timedelta

import anyio
from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from app.access.roles import Admin, Reader
from app.http.problems import database_unavailable
from app.operations.metrics import State
from app.services import Served
from app.storage.tables import now
from flatness.errors import FlatnessError, disk_full
from flatness.schema.service import ALL_PROJECTS, Cleaned, Cleanup

PROBE_SECONDS = 2

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers. No token is needed."""
    return {"status": "ok"}


@router.get("/readyz")
async def readiness(services: Served) -> dict[str, str]:
    """The database takes writes, and the broker and the disk work. No token is needed."""

    def can_write() -> bool:
        with services.database.write():
            return True

    if not await _in_time(can_write):
        raise database_unavailable()
    if not await _in_time(services.wakeups.is_reachable):
        raise FlatnessError("broker_unavailable", "The server cannot reach its broker. Jobs wait until it can.", 503)
    if not services.files.has_room():
        raise disk_full()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request, caller: Reader, services: Served) -> Response:
    """For Prometheus: the token's project, or all of them for an admin's token or one of the project `*`."""
    is_whole = caller.role == "admin" or caller.project == ALL_PROJECTS
    collector = request.app.state.registry if is_whole else State(services, caller.project)
    return Response(generate_latest(collector), media_type=CONTENT_TYPE_LATEST)


@router.post("/v1/cleanup")
def clean_up(request: Cleanup, _: Admin, services: Served) -> Cleaned:
    """Delete checkpoints that have gone unused, and old jobs' points, in every project. Baselines and results stay."""
    before, dry_run = now() - timedelta(days=request.older_than_days), request.dry_run
    checkpoints, points = (each.clean_up(before, dry_run=dry_run) for each in (services.checkpoints, services.points))
    freed = sum(checkpoints) + sum(points) if dry_run else services.files.sweep(services.database)
    return Cleaned(checkpoints=len(checkpoints), points=len(points), bytes=freed)


async def _in_time(probe: Callable[[], bool]) -> bool:
    with anyio.move_on_after(PROBE_SECONDS):
        return await anyio.to_thread.run_sync(probe, abandon_on_cancel=True, limiter=anyio.CapacityLimiter(1))
    return False
