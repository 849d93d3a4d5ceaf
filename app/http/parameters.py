"""Parameters that several routes take."""

from typing import Annotated

from fastapi import Depends, Header, Query, Response

from app.http.waiting import AnyWork
from app.storage.queries import Paging


async def _paging(
    limit: Annotated[int, Query(ge=1, le=200)] = 50,
    cursor: Annotated[str | None, Query(max_length=64, description="The `next` of the page before.")] = None,
) -> Paging:
    return Paging(limit, cursor)


PageQuery = Annotated[Paging, Depends(_paging)]
Wait = Annotated[float, Query(ge=0, le=3600, description="Hold the answer for up to this many seconds, until the end.")]
IdempotencyKey = Annotated[
    str | None,
    Header(pattern=r"^[ -~]{1,200}$", description="A repeat of the request with the same key gets the first answer."),
]


def located(work: AnyWork, collection: str, response: Response) -> AnyWork:
    response.headers["Location"] = f"/v1/{collection}/{work.id}"
    return work
