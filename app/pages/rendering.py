"""Templates, and who is looking at them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined

import flatness
from app.access.tokens import Caller
from app.http.addresses import path_of, prefix_of
from app.http.problems import problem_response
from app.pages.language import for_people, label_of
from flatness.errors import FlatnessError
from flatness.reports import findings, wording
from flatness.schema.choices import NORMS

FOLDER = Path(__file__).parent
POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
FOR_PROGRAMS = ("/v1", "/metrics", "/readyz")

_templates = Environment(
    loader=FileSystemLoader(FOLDER / "templates"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters.update(for_people=for_people, label=label_of)
_templates.globals.update(wording=wording, findings=findings, norms=NORMS, version=flatness.__version__)


def render(request: Request, template: str, status_code: int = 200, /, **context: object) -> Response:
    caller: Caller | None = getattr(request.state, "caller", None)
    may_write = caller is not None and caller.role in ("admin", "user")
    html = _templates.get_template(f"{template}.html").render(
        request=request, root=prefix_of(request), here=path_of(request), caller=caller, may_write=may_write, **context
    )
    return HTMLResponse(html, status_code, {"Content-Security-Policy": POLICY, "Cache-Control": "no-store"})


def answer_to(request: Request, error: FlatnessError) -> Response:
    """A page for a browser that follows a link, plain words for a page's own request, and else the problem itself."""
    is_a_page = not path_of(request).startswith(FOR_PROGRAMS)
    is_a_visit = "text/html" in request.headers.get("accept", "") and "authorization" not in request.headers
    if error.status == 401 and (is_a_page or is_a_visit):
        target = path_of(request) + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(f"{prefix_of(request)}/sign-in?{urlencode({'next': target})}", 303)
    if is_a_visit:
        return render(request, "error", error.status, error=error.problem)
    if "x-flatness-page" in request.headers:
        signed_out = "You are no longer signed in. Sign in in another tab, and try again."
        error = FlatnessError(error.code, signed_out if error.status == 401 else for_people(error.detail), error.status)
    return problem_response(error)


@dataclass
class SignedIn:
    request: Request
    project: str

    def render(self, template: str, /, **context: object) -> Response:
        return render(self.request, template, **context)


async def _signed_in(request: Request) -> SignedIn:
    caller: Caller | None = request.state.caller
    if caller is None or caller.role == "worker":
        raise FlatnessError("unauthorized", "Sign in with a token.", 401)
    return SignedIn(request, caller.project)


Viewer = Annotated[SignedIn, Depends(_signed_in)]
