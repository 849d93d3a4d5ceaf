"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Form, Request, Response
from fastapi.responses import RedirectResponse

from app.access.tokens import SESSION_SECONDS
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
    response = RedirectResponse(next if re.fullmatch(r"/[a-z][!-~]*", next) else "/", 303)  # never to another site
    # Lax and not Strict, so that a link from a pull request opens signed in.
    session, is_secure = services.tokens.session_for(caller), request.url.scheme == "https"
    response.set_cookie(COOKIE, session, SESSION_SECONDS, secure=is_secure, httponly=True, samesite="lax")
    return response


@router.post("/sign-out")
def sign_out() -> Response:
    response = RedirectResponse("/sign-in", 303)
    response.delete_cookie(COOKIE, httponly=True)
    return response
