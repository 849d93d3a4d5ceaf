"""What happens before any route: the caller is identified, and only then is a body read, within its limits."""

import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from app.access.tokens import Caller, Tokens
from app.http.addresses import mount_under_prefix, path_of
from app.http.lanes import urgently
from app.http.problems import EXPECTED, as_answer
from app.storage.files import Files
from flatness.errors import FlatnessError
from flatness.limits import JSON_BYTES, JSON_DEPTH, OUTCOME_BYTES

COOKIE = "flatness_session"
PROTECTED = ("/v1", "/metrics")
PROBES = ("/healthz", "/readyz")  # these must answer while the database does not
# These stream their bodies themselves.
UPLOADS = re.compile("/v1/(checkpoints|datasets|workers/jobs/[^/]+/points)/*")
SIGN_IN_BYTES = 4096
HEADERS = {"X-Content-Type-Options": "nosniff", "X-Frame-Options": "DENY", "Referrer-Policy": "same-origin"}


class Guard:
    def __init__(
        self, app: ASGIApp, tokens: Tokens, files: Files, answer_to: Callable[[Request, FlatnessError], Response]
    ) -> None:
        self._app, self._tokens, self._files, self._answer_to = app, tokens, files, answer_to

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        try:
            receive = await self._admit(Request(scope, receive))
        except EXPECTED as error:
            return await self._answer_to(Request(scope), as_answer(error))(scope, receive, send_with_headers)
        return await self._app(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> Receive:
        mount_under_prefix(request)
        path = path_of(request)
        caller = request.state.caller = None if path in PROBES else await self._identify(request)
        if caller is None and path.startswith(PROTECTED):
            raise FlatnessError(
                "unauthorized",
                "The request has no valid token. Send `Authorization: Bearer TOKEN`, or set FLATNESS_TOKEN for the "
                "client. A server that was given none keeps its own in the file `token` of its data folder.",
                401,
            )
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise FlatnessError("invalid_request", "The URL holds a NUL character.", 400)
        if caller and (request.method == "DELETE" or path == "/v1/cleanup"):
            self._files.make_room()
        if request.method not in ("POST", "PUT") or UPLOADS.fullmatch(path):
            return request.receive
        if caller is None or not path.startswith(PROTECTED):
            return _replayed(await _body(request, SIGN_IN_BYTES), request.receive)
        if path.endswith("/outcome") and caller.role in ("worker", "admin"):
            return _replayed(await _body(request, OUTCOME_BYTES), request.receive)
        body = await _body(request, JSON_BYTES)
        _check_depth(body)
        # `curl -d` calls everything a form. These routes take nothing but JSON.
        MutableHeaders(scope=request.scope)["content-type"] = "application/json"
        return _replayed(body, request.receive)

    async def _identify(self, request: Request) -> Caller | None:
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer":
            looked_up: Any = urgently if path_of(request).startswith("/v1/workers/") else run_in_threadpool
            return self._tokens.configured(token) or await looked_up(self._tokens.caller, token)
        # Another site can make a browser send the cookie, but not this header with it.
        if COOKIE in request.cookies and (request.method == "GET" or "x-flatness-page" in request.headers):
            return await run_in_threadpool(self._tokens.session_caller, request.cookies[COOKIE])
        return None


async def _body(request: Request, limit: int) -> bytes:
    body, too_large = bytearray(), FlatnessError("request_too_large", f"The body is over {limit} bytes.", 413)
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)


def _check_depth(body: bytes) -> None:
    # Outside strings. Once escapes are gone, every other stretch between quotes is one.
    structure = b"".join(re.sub(rb"\\.", b"", body).split(b'"')[::2])
    brackets = structure.translate(None, bytes({*range(256)} - {*b"[]{}"}))
    if len(brackets) > JSON_DEPTH and any(
        depth > JSON_DEPTH for depth in accumulate(1 if c in b"[{" else -1 for c in brackets)
    ):
        raise FlatnessError("request_too_large", f"The JSON is nested more than {JSON_DEPTH} levels deep.", 413)


def _replayed(body: bytes, rest: Receive) -> Receive:
    waiting: list[Message] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive() -> Message:
        return waiting.pop() if waiting else await rest()

    return receive
