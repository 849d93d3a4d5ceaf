"""Each page is a template over the services that the API uses. Whatever changes something goes through the API."""

import json
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Response
from starlette.concurrency import run_in_threadpool

from app.http.parameters import PageQuery
from app.jobs.reports import are_small
from app.pages.charts import across, chart_of
from app.pages.comparing import differing, ranked, unranked
from app.pages.fields import fields_of
from app.pages.rendering import Viewer
from app.services import Served
from app.storage.queries import Paging
from app.studies.reports import words_of
from flatness.reports.history import history_of, short_name
from flatness.schema.datasets import BUILT_IN
from flatness.schema.service import DatasetUpload, Status

MOST_DRAWN = 10  # jobs, on one plot
ROWS = 100  # of a study's table, on one page

router = APIRouter(include_in_schema=False)


@router.get("/")
@router.get("/jobs")
def jobs(viewer: Viewer, paging: PageQuery, services: Served, status: Status | None = None) -> Response:
    page, workers = services.jobs.list(viewer.project, paging, status), services.leases.workers(viewer.project)
    return viewer.render("jobs", page=page, status=status, workers=workers)


@router.get("/jobs/compare")
async def compare_jobs(
    viewer: Viewer,
    services: Served,
    job: Annotated[list[str], Query(max_length=100)] = [],  # noqa: B006
) -> Response:
    found = await run_in_threadpool(services.jobs.named, viewer.project, job)
    done = {name: each for name, each in found.items() if each.result}
    shown = partial(viewer.render, "compare", jobs=done, left_out=len({*job}) - len(done), most=MOST_DRAWN)
    if len(done) < 2 or len(kinds := {each.kind for each in done.values()}) > 1:
        return shown(tables=[])
    table, obstacles = differing(done)
    words = {"notes": [], "tables": [unranked(done)]}
    if not obstacles and kinds == {"measure"}:
        named, is_small = {name: each.id for name, each in done.items()}, are_small(done.values())
        words = json.loads(
            await services.workshop.made(viewer.request, ranked, viewer.project, named, is_small=is_small)
        )
    return shown(obstacles=obstacles, differing=table, **words)


@router.get("/jobs/{job_id}")
def job(job_id: str, viewer: Viewer, services: Served, repeated: bool = False) -> Response:
    found = services.jobs.get(viewer.project, job_id)
    pictures = services.jobs.pictures(found) if found.result else []
    return viewer.render("job", job=found, pictures=pictures, repeated=repeated)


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
def baseline(
    name: str, viewer: Viewer, paging: PageQuery, services: Served, moves: Annotated[str, Query(max_length=64)] = ""
) -> Response:
    page = services.checks.list(viewer.project, paging, name)
    history = history_of(page.items[::-1])
    return viewer.render(
        "baseline",
        baseline=services.baselines.get(viewer.project, name),
        moves=services.baselines.history(viewer.project, name, Paging(20, moves)),
        page=page,
        history=history,
        charts=[chart_of(history, series) for series in history.series],
        across=partial(across, history),
        short_name=short_name,
    )


@router.get("/studies")
def studies(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("studies", page=services.studies.list(viewer.project, paging))


@router.get("/studies/{study_id}")
async def study(study_id: str, viewer: Viewer, services: Served, start: Annotated[int, Query(ge=0)] = 0) -> Response:
    standing = await run_in_threadpool(services.studies.standing, viewer.project, study_id)
    words = await words_of(viewer.request, standing)
    return await run_in_threadpool(viewer.render, "study", study=standing.study, start=start, most=ROWS, words=words)


@router.get("/checkpoints")
def checkpoints(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    return viewer.render("checkpoints", page=services.checkpoints.list(viewer.project, paging))


@router.get("/checkpoints/{checkpoint_id}")
def checkpoint(checkpoint_id: str, viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    found = services.checkpoints.get(viewer.request.state.caller, checkpoint_id)
    return viewer.render(
        "checkpoint", checkpoint=found, page=services.jobs.list(viewer.project, paging, None, found.id)
    )


@router.get("/datasets")
def datasets(viewer: Viewer, paging: PageQuery, services: Served) -> Response:
    page, fields = services.datasets.list(viewer.project, paging), [*fields_of(DatasetUpload, but=("name",))]
    return viewer.render("datasets", page=page, built_in=BUILT_IN, fields=fields, values={})
