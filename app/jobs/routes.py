from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from app.access.roles import Reader, Writer
from app.http.downloads import A_FILE, Download
from app.http.drawings import PLOT, DrawingQuery
from app.http.parameters import Links, PageQuery, Wait
from app.jobs.reports import are_small, measurement_json, ranking_json
from app.services import Served
from app.storage.queries import no_result
from flatness.schema.rankings import Ranking
from flatness.schema.results import Measurement
from flatness.schema.service import Job, JobRequest, LandscapeRequest, Page, Status

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post("/jobs", status_code=202)
async def submit_job(request: JobRequest, caller: Writer, services: Served, links: Links) -> Job:
    """Measure a checkpoint. An identical request gets the same job, and so its stored result."""
    await services.datasets.fetch(links.request, request.dataset, request.split)
    return links.located(await run_in_threadpool(services.jobs.submit, request, caller.project))


@router.post("/landscapes", status_code=202)
async def submit_landscape(request: LandscapeRequest, caller: Writer, services: Served, links: Links) -> Job:
    """A job whose result is a landscape."""
    await services.datasets.fetch(links.request, request.dataset, request.split)
    return links.located(await run_in_threadpool(services.jobs.submit, request, caller.project))


@router.get("/jobs")
def list_jobs(
    caller: Reader,
    paging: PageQuery,
    services: Served,
    links: Links,
    status: Status | None = None,
    checkpoint: str | None = None,
) -> Page[Job]:
    return links.listed(services.jobs.list(caller.project, paging, status, checkpoint))


@router.get("/jobs/{job_id}")
async def get_job(job_id: str, caller: Reader, services: Served, links: Links, wait: Wait = 0) -> Job:
    return links.linked(await services.endings.wait(job_id, partial(services.jobs.get, caller.project, job_id), wait))


@router.get("/jobs/{job_id}/measurement", response_model=Measurement)
async def get_measurement(job_id: str, request: Request, caller: Reader, services: Served) -> Response:
    """The result, with its per-example values and a few adversarial images."""
    is_small = are_small([await run_in_threadpool(services.jobs.get, caller.project, job_id)])
    found = await services.workshop.made(request, measurement_json, caller.project, job_id, is_small=is_small)
    return Response(found, media_type="application/json")


@router.get("/jobs/{job_id}/points", response_class=Response, responses=A_FILE)
def get_points(job_id: str, caller: Reader, services: Served) -> Download:
    """The adversarial images and the worst ν of a job with `keep_points`, as a safetensors file."""
    return Download(services.points.path(caller.project, job_id), filename=f"points-{job_id}.safetensors")


@router.get("/jobs/{job_id}/plot.{format}", **PLOT)
async def plot_job(
    job_id: str,
    caller: Reader,
    drawing: DrawingQuery,
    services: Served,
    beside: Annotated[list[str], Query(max_length=9, description="Further jobs of the same kind.")] = [],  # noqa: B006
) -> Response:
    results, jobs = {}, await run_in_threadpool(services.jobs.named, caller.project, [job_id, *beside])
    for name, job in jobs.items():
        if job.result is None:
            raise no_result(f"The job {job.id} is {job.status}")
        results[name] = job.result
    return await drawing.of(results, f"{name if len(jobs) == 1 else f'{len(jobs)} jobs'} on {job.dataset}")


@router.get("/comparison", response_model=Ranking)
async def compare_jobs(
    request: Request,
    caller: Reader,
    services: Served,
    job: Annotated[list[str], Query(min_length=1, max_length=100, description="Measurements that have ended.")],
) -> Response:
    """Rank the jobs' models, with paired differences. They must have been measured alike, on the same images."""
    jobs = await run_in_threadpool(services.jobs.named, caller.project, job)
    named, is_small = {name: each.id for name, each in jobs.items()}, are_small(jobs.values())
    found = await services.workshop.made(request, ranking_json, caller.project, named, is_small=is_small)
    return Response(found, media_type="application/json")


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: str, caller: Writer, services: Served, links: Links) -> Job:
    """A job that has ended stays as it is."""
    return links.linked(services.jobs.cancel(caller.project, job_id))


@router.delete("/jobs/{job_id}", status_code=204)
def delete_job(job_id: str, caller: Writer, services: Served) -> None:
    """With its points."""
    has_points = services.jobs.get(caller.project, job_id).points_bytes
    services.jobs.delete(caller.project, job_id)
    if has_points:
        services.files.sweep(services.database)
