from datetime import timedelta

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from sqlalchemy import select

from app.access.roles import Admin, Reader
from app.services import Served
from app.storage.tables import now
from flatness.errors import FlatnessError, disk_full
from flatness.schema.service import Cleaned, Cleanup

router = APIRouter(tags=["operations"])


@router.get("/healthz")
async def health() -> dict[str, str]:
    """The process answers. No token is needed."""
    return {"status": "ok"}


@router.get("/readyz")
def readiness(services: Served) -> dict[str, str]:
    """The database, the broker and the disk all work. No token is needed."""
    with services.database.read() as session:
        session.execute(select(1))
    if not services.wakeups.is_reachable():
        raise FlatnessError("broker_unavailable", "The server cannot reach its broker. Jobs wait until it can.", 503)
    if not services.files.has_room():
        raise disk_full()
    return {"status": "ready"}


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
def metrics(request: Request, _: Reader) -> Response:
    """For Prometheus. They are totals over all projects."""
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


@router.post("/v1/cleanup")
def clean_up(request: Cleanup, _: Admin, services: Served) -> Cleaned:
    """Delete checkpoints that have gone unused, in every project. Baselines and results stay."""
    return services.checkpoints.clean_up(now() - timedelta(days=request.older_than_days), dry_run=request.dry_run)
