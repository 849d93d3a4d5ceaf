from functools import partial
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from starlette.concurrency import run_in_threadpool

from app.access.roles import Reader, Writer
from app.http.addresses import saved_as
from app.http.drawings import PLOT, DrawingQuery
from app.http.parameters import IdempotencyKey, Links, PageQuery, Wait
from app.services import Served
from app.studies.reports import Reading, as_csv, as_json, made
from app.studies.standing import Standing
from flatness.schema.service import Page, Study, StudyEntry, StudyRequest

router = APIRouter(prefix="/v1/studies", tags=["studies"])


@router.post("", status_code=202, response_model=Study)
async def submit_study(
    request: StudyRequest, caller: Writer, services: Served, links: Links, idempotency_key: IdempotencyKey = None
) -> Response:
    await services.datasets.fetch(links.request, request.dataset, request.split)
    await services.datasets.fetch(links.request, request.train_dataset, request.train_split or "train")
    standing = await run_in_threadpool(services.studies.submit, request, caller.project, idempotency_key)
    links.located(standing.study)
    return await _with_result(standing, links, 202)


@router.get("")
def list_studies(caller: Reader, paging: PageQuery, services: Served, links: Links) -> Page[Study]:
    return links.listed(services.studies.list(caller.project, paging))


@router.get("/{study_id}", response_model=Study)
async def get_study(
    study_id: str,
    caller: Reader,
    services: Served,
    links: Links,
    wait: Wait = 0,
    result: Annotated[bool, Query(description="False leaves it out, which is far quicker for a large study.")] = True,
) -> Study | Response:
    read = partial(services.studies.standing, caller.project, study_id)
    study = await services.endings.wait(study_id, lambda: read().study, wait) if wait or not result else None
    return links.linked(study) if study and not result else await _with_result(await run_in_threadpool(read), links)


@router.get("/{study_id}/table.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
async def study_table(study_id: str, request: Request, caller: Reader, services: Served) -> Response:
    standing = await run_in_threadpool(services.studies.standing, caller.project, study_id)
    return Response(await made(request, standing, as_csv), 200, saved_as(standing.study.name, "csv"), "text/csv")


@router.get("/{study_id}/plot.{format}", **PLOT)
async def plot_study(study_id: str, caller: Reader, drawing: DrawingQuery, services: Served) -> Response:
    standing = await run_in_threadpool(services.studies.standing, caller.project, study_id)
    return await drawing.of(Reading.of(caller.project, standing), standing.study.name)


@router.post("/{study_id}/checkpoints", status_code=202)
def add_to_study(study_id: str, entry: StudyEntry, caller: Writer, services: Served, links: Links) -> Study:
    """While the study is open."""
    return links.linked(services.studies.add(caller.project, study_id, entry))


@router.post("/{study_id}/close")
def close_study(study_id: str, caller: Writer, services: Served, links: Links) -> Study:
    """Take no more checkpoints. The study ends when those that it has are measured."""
    return links.linked(services.studies.close(caller.project, study_id))


@router.post("/{study_id}/cancel")
def cancel_study(study_id: str, caller: Writer, services: Served, links: Links) -> Study:
    return links.linked(services.studies.close(caller.project, study_id, cancel=True))


@router.delete("/{study_id}", status_code=204)
def delete_study(study_id: str, caller: Writer, services: Served) -> None:
    """Its finished jobs stay."""
    services.studies.delete(caller.project, study_id)


async def _with_result(standing: Standing, links: Links, status: int = 200) -> Response:
    """The result stays the text that the workshop made."""
    study = links.linked(standing.study)
    result, rest = await made(links.request, standing, as_json, study.url), study.model_dump_json(exclude={"result"})
    body = b'%b,"result":%b}' % (rest.removesuffix("}").encode(), result)
    return Response(body, status, links.response.headers, "application/json")
