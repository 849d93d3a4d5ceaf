"""Parameters that several routes take."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Header, Query, Request, Response

from app.http.waiting import AnyWork
from app.storage.queries import Paging
from flatness.schema.checks import Comparison
from flatness.schema.service import Check, Job, Page, Study, Work
from flatness.schema.studies import StudyResult

COLLECTIONS: dict[type[Work], str] = {Job: "jobs", Check: "checks", Study: "studies"}


async def _paging(
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[str | None, Query(max_length=64, description="The `next` of the page before.")] = None,
    q: Annotated[str, Query(max_length=200, description="Words in a name or a label, or the start of an id.")] = "",
) -> Paging:
    return Paging(limit, cursor, q)


PageQuery = Annotated[Paging, Depends(_paging)]
Wait = Annotated[float, Query(ge=0, le=3600, description="Hold the answer for up to this many seconds, until the end.")]
IdempotencyKey = Annotated[
    str | None,
    Header(pattern=r"^[ -~]{1,200}$", description="A repeat of the request with the same key gets the first answer."),
]


@dataclass
class Linker:
    """Gives work the addresses that this request's client knows the server by."""

    request: Request
    response: Response

    def linked(self, work: AnyWork) -> AnyWork:
        work.url = f"{self.request.base_url}{COLLECTIONS[type(work)]}/{work.id}"
        if isinstance(result := getattr(work, "result", None), Comparison | StudyResult):
            result.url = work.url
        return work

    def located(self, work: AnyWork) -> AnyWork:
        self.response.headers["Location"] = f"{self.request.base_url.path}v1/{COLLECTIONS[type(work)]}/{work.id}"
        return self.linked(work)

    def listed(self, page: Page[AnyWork]) -> Page[AnyWork]:
        return Page(items=[*map(self.linked, page.items)], next=page.next)


async def _linker(request: Request, response: Response) -> Linker:
    return Linker(request, response)


Links = Annotated[Linker, Depends(_linker)]
