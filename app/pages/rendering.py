"""Templates, and who is looking at them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

import flatness
from app.access.tokens import Caller
from app.http.addresses import path_of, prefix_of
from flatness.errors import FlatnessError
from flatness.reports import findings, wording
from flatness.schema.choices import NORMS

FOLDER = Path(__file__).parent
POLICY = "default-src 'self'; img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"

_templates = Environment(
    loader=FileSystemLoader(FOLDER / "templates"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_templates.filters["with_code"] = lambda text: Markup().join(
    Markup("<code>%s</code>") % part if place % 2 else part for place, part in enumerate(text.split("`"))
)
_templates.globals.update(wording=wording, findings=findings, norms=NORMS, version=flatness.__version__)


def render(request: Request, template: str, status_code: int = 200, /, **context: object) -> Response:
    caller: Caller | None = getattr(request.state, "caller", None)
    may_write = caller is not None and caller.role in ("admin", "user")
    html = _templates.get_template(f"{template}.html").render(
        request=request, root=prefix_of(request), here=path_of(request), caller=caller, may_write=may_write, **context
    )
    return HTMLResponse(html, status_code, {"Content-Security-Policy": POLICY, "Cache-Control": "no-store"})


def error_page(request: Request, error: FlatnessError) -> Response:
    if error.status == 401:
        target = path_of(request) + (f"?{request.url.query}" if request.url.query else "")
        return RedirectResponse(f"{prefix_of(request)}/sign-in?{urlencode({'next': target})}", 303)
    return render(request, "error", error.status, error=error.problem)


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
