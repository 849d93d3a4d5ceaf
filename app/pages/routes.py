"""Each page is a template over the services that the API uses. Whatever changes something goes through the API."""

import json
from typing import Annotated

from fastapi import APIRouter, Query, Response
from starlette.concurrency import run_in_threadpool

from app.http.parameters import PageQuery
from app.pages.rendering import Viewer
from app.services import Served
from app.storage.queries import Paging
from app.studies.reports import as_words, made
from flatness.schema.datasets import BUILT_IN
from flatness.schema.service import Status

router = APIRouter(include_in_schema=False)


@router.get("/")
@router.get("/jobs")
def jobs(viewer: Viewer, paging: PageQuery, services: Served, status: Status | None = None) -> Response:
    page, workers = services.jobs.list(viewer.project, paging, status), services.leases.serving(viewer.project)
    return viewer.render("jobs", page=page, status=status, workers=workers)


@router.get("/jobs/new")
def new_job(viewer: Viewer, services: Served) -> Response:
    stored = services.datasets.list(viewer.project, Paging(200)).items
    splits = [(each.name, each.split) for each in stored]
    splits += [(name, "test") for name in BUILT_IN if (name, "test") not in splits]
    return viewer.render(
        "new_job", splits=splits, checkpoints=services.checkpoints.list(viewer.project, Paging()).items
    )


@router.get("/jobs/compare")
def compare_jobs(viewer: Viewer, services: Served, job: Annotated[list[str], Query(max_length=10)] = []) -> Response:  # noqa: B006
    return viewer.render("compare", jobs=[services.jobs.get(viewer.project, identifier) for identifier in job])


@router.get("/jobs/{job_id}")
def job(job_id: str, viewer: Viewer, services: Served) -> Response:
    found = services.jobs.get(viewer.project, job_id)
    pictures = services.jobs.pictures(found) if found.result else []
    return viewer.render("job", job=found, pictures=pictures)


@router.get("/checks")
def checks(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("checks", page=services.checks.list(viewer.project, paging))


@router.get("/checks/{check_id}")
def check(check_id: str, viewer: Viewer, services: Served) -> Response:
    return viewer.render("check", check=services.checks.get(viewer.project, check_id))


@router.get("/baselines")
def baselines(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("baselines", page=services.baselines.list(viewer.project, paging))


@router.get("/baselines/{name}")
def baseline(name: str, viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    moves = services.baselines.history(viewer.project, name, Paging()).items
    return viewer.render("baseline", name=name, moves=moves, page=services.checks.list(viewer.project, paging, name))


@router.get("/studies")
def studies(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("studies", page=services.studies.list(viewer.project, paging))


@router.get("/studies/{study_id}")
async def study(study_id: str, viewer: Viewer, services: Served) -> Response:
    standing = await run_in_threadpool(services.studies.standing, viewer.project, study_id)
    words = json.loads(await made(viewer.request, standing, as_words))
    return await run_in_threadpool(viewer.render, "study", study=standing.study, **words)


@router.get("/datasets")
def datasets(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("datasets", page=services.datasets.list(viewer.project, paging), built_in=BUILT_IN)
