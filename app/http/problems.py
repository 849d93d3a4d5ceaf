"""Every error as an RFC 9457 object."""

import errno
import logging
from collections.abc import Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from sqlalchemy.exc import InterfaceError, InternalError, OperationalError
from sqlalchemy.exc import TimeoutError as PoolTimeout
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse
from starlette.routing import Match

from flatness.errors import FlatnessError, ProblemDetails, disk_full, last_line
from flatness.schema.requests import invalid_request

MEDIA_TYPE = "application/problem+json"
DATABASE_ERRORS = (OperationalError, InterfaceError, InternalError, PoolTimeout)
EXPECTED = (FlatnessError, RequestValidationError, HTTPException, ClientDisconnect, OSError, *DATABASE_ERRORS)
# For the OpenAPI schema.
RESPONSES: dict[int | str, dict[str, Any]] = {
    status: {"description": "An error.", "content": {MEDIA_TYPE: {"schema": ProblemDetails.model_json_schema()}}}
    for status in ("4XX", "5XX")
}

log = logging.getLogger(__name__)


def handle_errors(api: FastAPI, answer_to: Callable[[Request, FlatnessError], Response]) -> None:
    async def handle(request: Request, error: Exception) -> Response:
        response = answer_to(request, as_answer(error))
        if response.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
            response.headers["Allow"] = ", ".join(_allowed_methods(request))
        return response

    for kind in (*EXPECTED, Exception):
        api.add_exception_handler(kind, handle)


def problem_response(error: FlatnessError) -> JSONResponse:
    headers = {
        401: {"WWW-Authenticate": "Bearer"},
        429: {"Retry-After": "2" if error.code == "busy" else "30"},
        503: {"Retry-After": "1"},
    }
    return JSONResponse(error.problem.model_dump(), error.status, headers.get(error.status), MEDIA_TYPE)


def as_answer(error: Exception) -> FlatnessError:
    if isinstance(error, FlatnessError):
        return error
    if isinstance(error, RequestValidationError):
        return invalid_request(error.errors())
    if isinstance(error, HTTPException):
        return _from_status(error)
    if isinstance(error, ClientDisconnect):
        return FlatnessError("invalid_request", "The connection closed before the request's end. Send it again.", 400)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return disk_full()
    if isinstance(error, DATABASE_ERRORS):
        cause = last_line(getattr(error, "orig", error))
        log.warning("The database is unavailable: %s", cause)
        if "disk is full" in cause:
            return disk_full()
        return database_unavailable()
    log.error("A request failed", exc_info=error)
    return FlatnessError("internal_error", "The server failed. Its log has the cause; please report it.", 500)


def database_unavailable() -> FlatnessError:
    return FlatnessError("database_unavailable", "The server cannot write to its database. Try again shortly.", 503)


def _from_status(error: HTTPException) -> FlatnessError:
    if error.status_code == HTTPStatus.NOT_FOUND:
        return FlatnessError("not_found", "There is no such endpoint. /docs lists them.", 404)
    if error.status_code == HTTPStatus.METHOD_NOT_ALLOWED:
        return FlatnessError("method_not_allowed", "This endpoint takes other methods. /docs lists them.", 405)
    return FlatnessError("invalid_request", f"{error.detail}.", error.status_code)


def _allowed_methods(request: Request) -> list[str]:
    return [
        method
        for method in ("GET", "POST", "PUT", "DELETE")
        if any(route.matches({**request.scope, "method": method})[0] is Match.FULL for route in request.app.routes)
    ]
