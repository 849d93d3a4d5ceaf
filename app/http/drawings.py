"""A plot as a response."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from fastapi import Depends, Response

if TYPE_CHECKING:
    from flatness.reports.plots.drawing import Subject

MEDIA_TYPES = {"png": "image/png", "svg": "image/svg+xml"}
PLOT: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"description": "The plot.", "content": {kind: {} for kind in MEDIA_TYPES.values()}}},
}


@dataclass
class Drawing:
    format: Literal["png", "svg"]
    theme: Literal["light", "dark"] = "light"

    def of(self, subject: "Subject") -> Response:
        from flatness.reports.plots.drawing import rendered  # matplotlib is slow to import

        headers = {"Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:"}
        return Response(
            rendered(subject, self.format, self.theme), headers=headers, media_type=MEDIA_TYPES[self.format]
        )


DrawingQuery = Annotated[Drawing, Depends()]
