"""A plot as a response."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Depends, Query, Request, Response

from app.http.addresses import saved_as
from app.services import Served
from app.storage.database import Database

if TYPE_CHECKING:
    from flatness.reports.plots.drawing import Subject

MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}
PLOT: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"description": "The plot.", "content": {kind: {} for kind in MEDIA_TYPES.values()}}},
}


@dataclass
class Drawing:
    request: Request
    services: Served
    format: Literal["png", "svg"]
    theme: Literal["light", "dark"] = "light"
    narrow: Annotated[bool, Query(description="For a phone.")] = False

    async def of(self, subject: "Subject | Callable[[Database], Subject]", title: str) -> Response:
        """What is large is given as a function that reads it."""
        image = await self.services.workshop.made(
            self.request, _drawn, subject, self.format, self.theme, self.narrow, title
        )
        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
        headers |= saved_as(title, self.format)
        return Response(image, headers=headers, media_type=MEDIA_TYPES[self.format])


def _drawn(database: Database, subject: Any, image_format: str, theme: str, narrow: bool, title: str) -> bytes:
    from flatness.reports.plots.drawing import rendered  # only the workshop's processes need matplotlib

    return rendered(
        subject(database) if callable(subject) else subject, image_format, theme, narrow=narrow, title=title
    )


DrawingQuery = Annotated[Drawing, Depends()]
