"""What a worker calls."""

from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, Response
from fastapi.responses import FileResponse, StreamingResponse
from starlette.concurrency import run_in_threadpool

from app.access.roles import Reader, WorkerCaller
from app.http.lanes import urgently
from app.services import Served
from app.storage.files import Files, file_missing
from flatness.inputs.datasets import stored
from flatness.schema.leases import Claim, Outcome, Renewal, Sha256, WorkerInfo
from flatness.schema.service import Worker

BYTES = "application/octet-stream"
A_FILE: dict[int | str, dict[str, Any]] = {200: {"content": {BYTES: {}}}}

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
def fetch_checkpoint(job_id: str, attempt: int, caller: WorkerCaller, services: Served) -> FileResponse:
    return FileResponse(_kept(services, services.leases.held(job_id, attempt, caller).checkpoint), media_type=BYTES)


@router.get("/jobs/{job_id}/examples", response_class=Response, responses=A_FILE)
def fetch_examples(job_id: str, attempt: int, caller: WorkerCaller, services: Served) -> StreamingResponse:
    """The part of its dataset that the job reads."""
    order = services.leases.held(job_id, attempt, caller)
    path = _kept(services, order.dataset_sha256)
    if not _is_whole(services.files, order.dataset_sha256, path.stat().st_mtime_ns):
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


@lru_cache(1000)
def _is_whole(files: Files, sha256: str, changed: int) -> bool:
    """A worker gets only a part of a dataset, so it cannot check the hash. This does, once for each state of it."""
    return not files.drop_if_damaged(sha256)


@router.post("/jobs/{job_id}/outcome", status_code=204)
async def report_outcome(job_id: str, outcome: Outcome, caller: WorkerCaller, services: Served) -> None:
    await urgently(services.leases.conclude, job_id, outcome, caller)
    await run_in_threadpool(services.advance)
