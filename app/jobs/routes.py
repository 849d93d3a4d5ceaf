from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response

from app.access.roles import Reader, Writer
from app.http.drawings import PLOT, DrawingQuery
from app.http.parameters import Links, PageQuery, Wait
from app.jobs.service import no_result
from app.services import Served
from flatness.schema.results import Measurement
from flatness.schema.service import Job, JobRequest, LandscapeRequest, Page, Status

router = APIRouter(prefix="/v1", tags=["jobs"])


@router.post("/jobs", status_code=202)
def submit_job(request: JobRequest, caller: Writer, services: Served, links: Links) -> Job:
    """Measure a checkpoint. An identical request gets the same job, and so its stored result."""
    return links.located(services.jobs.submit(request, caller.project))


@router.post("/landscapes", status_code=202)
def submit_landscape(request: LandscapeRequest, caller: Writer, services: Served, links: Links) -> Job:
    """A job whose result is a landscape."""
    return links.located(services.jobs.submit(request, caller.project))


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


@router.get("/jobs/{job_id}/measurement")
def get_measurement(job_id: str, caller: Reader, services: Served) -> Measurement:
    """The result, with its per-example values and a few adversarial images."""
    return services.jobs.measurement(caller.project, job_id)


@router.get("/jobs/{job_id}/plot.{format}", **PLOT)
def plot_job(
    job_id: str,
    caller: Reader,
    drawing: DrawingQuery,
    services: Served,
    beside: Annotated[list[str], Query(max_length=9, description="Further jobs of the same kind.")] = [],  # noqa: B006
) -> Response:
    jobs = [services.jobs.get(caller.project, identifier) for identifier in (job_id, *beside)]
    results = {}
    for job in jobs:
        if job.result is None:
            raise no_result(f"The job {job.id} is {job.status}")
        is_unique = sum(other.checkpoint_name == job.checkpoint_name for other in jobs) == 1
        results[job.checkpoint_name if is_unique else f"{job.checkpoint_name} ({job.id[-6:]})"] = job.result
    return drawing.of(results)


@router.post("/jobs/{job_id}/cancel")
def cancel_job(job_id: str, caller: Writer, services: Served, links: Links) -> Job:
    """A job that has ended stays as it is."""
    return links.linked(services.jobs.cancel(caller.project, job_id))


@router.delete("/jobs/{job_id}", status_code=204)
def delete_job(job_id: str, caller: Writer, services: Served) -> None:
    services.jobs.delete(caller.project, job_id)
