from functools import partial

from fastapi import APIRouter, Response

from app.access.roles import Reader, Writer
from app.http.drawings import PLOT, DrawingQuery
from app.http.parameters import IdempotencyKey, Links, PageQuery, Wait
from app.services import Served
from flatness.reports.studies import study_csv
from flatness.schema.service import Page, Study, StudyEntry, StudyRequest

router = APIRouter(prefix="/v1/studies", tags=["studies"])


@router.post("", status_code=202)
def submit_study(
    request: StudyRequest, caller: Writer, services: Served, links: Links, idempotency_key: IdempotencyKey = None
) -> Study:
    return links.located(services.studies.submit(request, caller.project, idempotency_key))


@router.get("")
def list_studies(caller: Reader, paging: PageQuery, services: Served, links: Links) -> Page[Study]:
    return links.listed(services.studies.list(caller.project, paging))


@router.get("/{study_id}")
async def get_study(study_id: str, caller: Reader, services: Served, links: Links, wait: Wait = 0) -> Study:
    return links.linked(
        await services.endings.wait(study_id, partial(services.studies.get, caller.project, study_id), wait)
    )


@router.get("/{study_id}/table.csv", response_class=Response, responses={200: {"content": {"text/csv": {}}}})
def study_table(study_id: str, caller: Reader, services: Served) -> Response:
    return Response(study_csv(services.studies.result(caller.project, study_id)), media_type="text/csv")


@router.get("/{study_id}/plot.{format}", **PLOT)
def plot_study(study_id: str, caller: Reader, drawing: DrawingQuery, services: Served) -> Response:
    return drawing.of(services.studies.result(caller.project, study_id))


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
