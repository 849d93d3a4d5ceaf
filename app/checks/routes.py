from functools import partial
from typing import Annotated, Literal

from fastapi import APIRouter, Path, Response
from starlette.concurrency import run_in_threadpool

from app.access.roles import Reader, Writer
from app.http.addresses import saved_as
from app.http.drawings import PLOT, DrawingQuery
from app.http.parameters import IdempotencyKey, Links, PageQuery, Wait
from app.services import Served
from app.storage.queries import Paging, no_result
from flatness.errors import FlatnessError
from flatness.reports.checks import junit, markdown
from flatness.reports.findings import sides_sentence
from flatness.schema.service import Baseline, BaselineName, BaselineRequest, Check, CheckRequest, Page

router = APIRouter(prefix="/v1", tags=["checks"])

REPORTS = {"md": (markdown, "text/markdown"), "xml": (junit, "application/xml")}


@router.post("/checks", status_code=202)
async def submit_check(
    request: CheckRequest, caller: Writer, services: Served, links: Links, idempotency_key: IdempotencyKey = None
) -> Check:
    """Compare a checkpoint with a baseline, with limits, or with both."""
    await services.datasets.fetch(links.request, request.dataset, request.split)
    return links.located(await run_in_threadpool(services.checks.submit, request, caller.project, idempotency_key))


@router.get("/checks")
def list_checks(
    caller: Reader, paging: PageQuery, services: Served, links: Links, baseline: str | None = None
) -> Page[Check]:
    return links.listed(services.checks.list(caller.project, paging, baseline))


@router.get("/checks/{check_id}")
async def get_check(check_id: str, caller: Reader, services: Served, links: Links, wait: Wait = 0) -> Check:
    return links.linked(
        await services.endings.wait(check_id, partial(services.checks.get, caller.project, check_id), wait)
    )


@router.get(
    "/checks/{check_id}/report.{format}",
    response_class=Response,
    responses={200: {"content": {kind: {} for _, kind in REPORTS.values()}}},
)
def report_check(
    check_id: str, format: Literal["md", "xml"], caller: Reader, services: Served, links: Links
) -> Response:
    """Markdown, or JUnit XML. A check that failed is reported as an error."""
    check, (write, media_type) = links.linked(services.checks.get(caller.project, check_id)), REPORTS[format]
    outcome = check.result or (check.error and FlatnessError.from_problem(check.error).seen_at(check.url).problem)
    if outcome is None:
        raise no_result(f"The check is {check.status}")
    return Response(
        write(outcome, check.labels), 200, saved_as(f"check of {check.checkpoint_name}", format), media_type
    )


@router.get("/checks/{check_id}/plot.{format}", **PLOT)
async def plot_check(check_id: str, caller: Reader, drawing: DrawingQuery, services: Served) -> Response:
    check = await run_in_threadpool(services.checks.get, caller.project, check_id)
    if check.result is None:
        raise no_result(f"The check is {check.status}")
    return await drawing.of(check.result, sides_sentence(check).rstrip("."))


@router.post("/checks/{check_id}/cancel")
def cancel_check(check_id: str, caller: Writer, services: Served, links: Links) -> Check:
    return links.linked(services.checks.cancel(caller.project, check_id))


@router.delete("/checks/{check_id}", status_code=204)
def delete_check(check_id: str, caller: Writer, services: Served) -> None:
    services.checks.delete(caller.project, check_id)


@router.put("/baselines/{name}")
def move_baseline(
    name: Annotated[BaselineName, Path()], request: BaselineRequest, caller: Writer, services: Served
) -> Baseline:
    """Point the name at a checkpoint, or at several runs. Where it pointed before stays in its history."""
    return services.baselines.move(caller.project, name, request)


@router.get("/baselines")
def list_baselines(caller: Reader, paging: PageQuery, services: Served) -> Page[Baseline]:
    return services.baselines.list(caller.project, paging)


@router.get("/baselines/{name}")
def get_baseline(name: str, caller: Reader, services: Served) -> Baseline:
    return services.baselines.get(caller.project, name)


@router.get("/baselines/{name}/history")
def baseline_history(name: str, caller: Reader, paging: PageQuery, services: Served) -> Page[Baseline]:
    return services.baselines.history(caller.project, name, paging)


@router.get("/baselines/{name}/plot.{format}", **PLOT)
async def plot_baseline(name: str, caller: Reader, drawing: DrawingQuery, services: Served) -> Response:
    """The figures of the baseline and of the candidates, over its last 100 checks."""
    await run_in_threadpool(services.baselines.get, caller.project, name)
    checks = await run_in_threadpool(services.checks.list, caller.project, Paging(100), name)
    return await drawing.of(checks.items[::-1], f"Checks against {name}")


@router.delete("/baselines/{name}", status_code=204)
def delete_baseline(name: str, caller: Writer, services: Served) -> None:
    """With its history."""
    services.baselines.delete(caller.project, name)
