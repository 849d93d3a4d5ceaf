"""What a worker calls."""

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse

from app.access.roles import Reader, WorkerCaller
from app.services import Served
from flatness.errors import FlatnessError
from flatness.schema.leases import Claim, Outcome, Renewal, WorkerInfo
from flatness.schema.service import Worker

router = APIRouter(prefix="/v1/workers", tags=["workers"])


@router.get("")
def list_workers(caller: Reader, services: Served) -> list[Worker]:
    """The live workers that serve this project."""
    return services.leases.workers(None if caller.role == "admin" else caller.project)


@router.post("/heartbeat", status_code=204)
def heartbeat(worker: WorkerInfo, caller: WorkerCaller, services: Served) -> None:
    services.leases.heartbeat(worker, caller)


@router.post("/claim")
def claim_job(worker: WorkerInfo, caller: WorkerCaller, services: Served) -> Claim | None:
    """The next job that this worker can run, or null."""
    return services.leases.claim(worker, caller)


@router.post("/jobs/{job_id}/lease", status_code=204)
def renew_lease(job_id: str, renewal: Renewal, caller: WorkerCaller, services: Served) -> None:
    services.leases.renew(job_id, renewal, caller)


@router.get(
    "/jobs/{job_id}/files/{sha256}",
    response_class=Response,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def fetch_file(job_id: str, sha256: str, attempt: int, caller: WorkerCaller, services: Served) -> FileResponse:
    path = services.files.path(services.leases.file_of(job_id, attempt, sha256, caller))
    if not path.exists():
        raise FlatnessError(
            "file_missing", "The job's file is gone from the server's data folder. Upload it again.", 410
        )
    return FileResponse(path, media_type="application/octet-stream")


@router.post("/jobs/{job_id}/outcome", status_code=204)
def report_outcome(job_id: str, outcome: Outcome, caller: WorkerCaller, services: Served) -> None:
    services.leases.conclude(job_id, outcome, caller)
    services.checks.advance()
