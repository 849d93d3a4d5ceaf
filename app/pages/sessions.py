"""Signing in and out."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from app.access.tokens import SESSION_LENGTH
from app.http.addresses import prefix_of
from app.http.guard import COOKIE
from app.pages.rendering import render
from app.services import Served
from flatness.errors import FlatnessError

router = APIRouter(include_in_schema=False)


@router.get("/sign-in")
def sign_in_page(request: Request, next: str = "/") -> Response:
    return render(request, "sign_in", next=next, is_refused=False)


@router.post("/sign-in")
def sign_in(
    request: Request, services: Served, token: Annotated[str, Form()] = "", next: Annotated[str, Form()] = "/"
) -> Response:
    if request.headers.get("sec-fetch-site") == "cross-site":
        raise FlatnessError("forbidden", "Sign in from this server's own page.", 403)
    caller = services.tokens.caller(token)
    if caller is None or caller.role == "worker":
        return render(request, "sign_in", 401, next=next, is_refused=True)
    # Never to another site.
    response = RedirectResponse(prefix_of(request) + (next if re.fullmatch(r"/[a-z][!-~]*", next) else "/"), 303)
    seconds = int(SESSION_LENGTH.total_seconds())
    response.set_cookie(COOKIE, services.tokens.session_for(caller), seconds, **_cookie_options(request))
    return response


@router.post("/sign-out")
def sign_out(request: Request, services: Served) -> Response:
    if COOKIE in request.cookies:
        services.tokens.end_session(request.cookies[COOKIE])
    response = RedirectResponse(f"{prefix_of(request)}/sign-in", 303)
    response.delete_cookie(COOKIE, **_cookie_options(request))
    return response


def _cookie_options(request: Request) -> dict[str, Any]:
    """Lax and not Strict, so that a link from a pull request opens signed in. A browser knows if a proxy adds TLS."""
    is_secure = request.url.scheme == "https" or request.headers.get("origin", "").startswith("https:")
    return {"path": prefix_of(request) or "/", "secure": is_secure, "httponly": True, "samesite": "lax"}
