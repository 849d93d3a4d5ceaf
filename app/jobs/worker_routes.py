"""What a worker calls."""

from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Body, Request, Response
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from app.access.roles import Reader, WorkerCaller
from app.http.downloads import A_FILE, BYTES, Download
from app.http.lanes import urgently
from app.http.uploads import UPLOAD_BODY, receive
from app.services import Served
from app.storage.files import file_missing
from flatness.errors import FlatnessError
from flatness.inputs.datasets import stored
from flatness.schema.leases import Claim, Outcome, Renewal, Sha256, WorkerInfo
from flatness.schema.service import Worker

router = APIRouter(prefix="/v1/workers", tags=["workers"])


@router.get("")
def list_workers(caller: Reader, services: Served) -> list[Worker]:
    """The live workers that serve this project."""
    return services.leases.workers(None if caller.role == "admin" else caller.project)


@router.post("/heartbeat", status_code=204)
async def heartbeat(worker: WorkerInfo, caller: WorkerCaller, services: Served) -> None:
    await urgently(services.leases.heartbeat, worker, caller)


@router.post("/claim")
async def claim_job(worker: WorkerInfo, caller: WorkerCaller, services: Served) -> Claim | None:
    """The next job that this worker can run, or null."""
    return await urgently(services.leases.claim, worker, caller)


@router.post("/jobs/{job_id}/lease", status_code=204)
async def renew_lease(job_id: str, renewal: Renewal, caller: WorkerCaller, services: Served) -> None:
    await urgently(services.leases.renew, job_id, renewal, caller)


@router.get("/jobs/{job_id}/checkpoint", response_class=Response, responses=A_FILE)
def fetch_checkpoint(job_id: str, attempt: int, caller: WorkerCaller, services: Served) -> Download:
    return Download(_kept(services, services.leases.held(job_id, attempt, caller).checkpoint))


@router.get("/jobs/{job_id}/examples", response_class=Response, responses=A_FILE)
def fetch_examples(job_id: str, attempt: int, caller: WorkerCaller, services: Served) -> StreamingResponse:
    """The part of its dataset that the job reads."""
    order = services.leases.held(job_id, attempt, caller)
    path = _kept(services, order.dataset_sha256)
    if not services.files.is_whole(order.dataset_sha256):  # a worker gets only a part, so it cannot check the hash
        raise file_missing("The job's dataset was damaged, and")
    size, blocks = stored.streamed(stored.load(path).part(order.settings))
    return StreamingResponse(blocks, media_type=BYTES, headers={"Content-Length": str(size)})


@router.post("/files")
def unneeded_files(
    hashes: Annotated[list[Sha256], Body(max_length=1000)], caller: WorkerCaller, services: Served
) -> list[str]:
    """Those of the hashes in a worker's cache that no project of its token has a use for."""
    return services.leases.unneeded(hashes, caller)


def _kept(services: Served, sha256: str) -> Path:
    if not services.files.has(sha256):
        raise file_missing("The job's file")
    return services.files.path(sha256)


@router.put("/jobs/{job_id}/points", status_code=204, openapi_extra=UPLOAD_BODY)
async def send_points(job_id: str, attempt: int, request: Request, caller: WorkerCaller, services: Served) -> None:
    """The file of a job with `keep_points`, before its outcome."""
    if not (await urgently(services.leases.held, job_id, attempt, caller)).keep_points:
        raise FlatnessError("invalid_request", "The job has no `keep_points`. Send its outcome alone.")
    with services.files.workspace() as folder:
        upload = await receive(request, folder / "upload", services.files, services.settings.max_upload_bytes)
        await run_in_threadpool(services.leases.take_points, job_id, attempt, upload, caller)


@router.post("/jobs/{job_id}/outcome", status_code=204)
async def report_outcome(job_id: str, outcome: Outcome, caller: WorkerCaller, services: Served) -> None:
    await urgently(services.leases.conclude, job_id, outcome, caller)
    await run_in_threadpool(services.advance)
