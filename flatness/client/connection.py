"""HTTP to a server that may be restarting. Every request of the API is safe to repeat."""

import ipaddress
import os
import ssl
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import httpx

from flatness.errors import FlatnessError, ProblemDetails, last_line
from flatness.locations import token_link

Value = TypeVar("Value")
OnBlock = Callable[[], None]  # it ends a transfer by raising

DEFAULT_SERVER = "http://127.0.0.1:8000"
FIRST_CONTACT_SECONDS = 5  # a server that has never answered is more likely mistyped than restarting


def is_passing(error: FlatnessError) -> bool:
    """Whether the same request may well succeed in a moment."""
    return error.status in (502, 503, 504) or (error.status == 429 and error.code != "queue_full")


class Connection:
    def __init__(self, server: str | None, token: str | None, retry_seconds: float | None) -> None:
        self.url = _address(server or os.environ.get("FLATNESS_SERVER") or DEFAULT_SERVER)
        self._token = token
        self._patience = retry_seconds
        self._has_answered = False
        self._http = httpx.Client(
            base_url=self.url,
            timeout=httpx.Timeout(3600, connect=5),  # an answer may wait for a dataset to be decoded
            verify=self.url.scheme == "https" and _trusted(),  # loading the certificates takes longer than a request
            trust_env=not _is_loopback(self.url.host),  # for its proxies
        )
        self.close = weakref.finalize(self, self._http.close)

    def request(
        self, method: str, path: str, *, file: Path | None = None, on_block: OnBlock = lambda: None, **options: Any
    ) -> httpx.Response:
        """`options` are httpx's. Parameters that are None are left out."""
        headers = options.pop("headers", {}) | ({"Content-Length": str(file.stat().st_size)} if file else {})
        params = {name: value for name, value in options.pop("params", {}).items() if value is not None}

        def send() -> httpx.Response:
            content = _blocks(file, on_block) if file else None
            sent = headers | self._authorization()
            return self._checked(
                self._http.request(method, path, content=content, headers=sent, params=params, **options)
            )

        return self._retried(send)

    def upload(self, path: str, file: Path, on_block: OnBlock, **params: Any) -> None:
        if (response := self.request("PUT", path, file=file, on_block=on_block, params=params)).status_code != 204:
            raise self._foreign(response)

    def download(self, path: str, target: Path, on_block: OnBlock = lambda: None, **params: Any) -> None:
        def fetch() -> None:
            stream = self._http.stream("GET", path, params=params, headers=self._authorization(), timeout=30)
            with stream as response, target.open("wb") as file:
                if self._checked(response).headers.get("Content-Type", "").startswith("text/html"):
                    raise self._foreign(response)
                for block in response.iter_bytes():  # gathering them into larger ones takes twice as long
                    file.write(block)
                    on_block()

        self._retried(fetch)

    def _authorization(self) -> dict[str, str]:
        token = self._token or find_token(str(self.url))
        if token and not (token.strip().isascii() and token.strip().isprintable()):
            raise FlatnessError("unauthorized", "The token holds characters that no token has. Copy it again.", 401)
        return {"Authorization": f"Bearer {token.strip()}"} if token and token.strip() else {}

    def _checked(self, response: httpx.Response) -> httpx.Response:
        self._has_answered = True
        if response.is_success:
            return response
        try:
            error = FlatnessError.from_problem(ProblemDetails.model_validate_json(response.read()))
        except ValueError:
            error = self._foreign(response)
        if response.status_code == 429:
            error.retry_after = _seconds_until(response.headers.get("Retry-After", ""))
        raise error

    def _foreign(self, response: httpx.Response) -> FlatnessError:
        """For an answer that is not the server's own."""
        if response.status_code == 413:
            size = int(response.request.headers.get("Content-Length", 0))
            return FlatnessError(
                "proxy_limit",
                f"A proxy before {self._shown} refuses a request of {size:,} bytes. Raise its limit on a request's "
                "body, which in nginx is `client_max_body_size`.",
                413,
            )
        return FlatnessError(
            "unexpected_answer",
            f"{self._shown} answered {response.status_code} {response.reason_phrase}, and not as a flatness server "
            "does. Check the URL, and any proxy before the server.",
            502 if response.is_success else response.status_code,
        )

    def _retried(self, attempt: Callable[[], Value]) -> Value:
        failing_since, pause = None, 0.05
        while True:
            try:
                return attempt()
            except httpx.TransportError as cause:
                is_untrusted = "CERTIFICATE_VERIFY_FAILED" in str(cause)
                fix = "set SSL_CERT_FILE to its CA's certificate" if is_untrusted else "start `flatness serve`"
                detail = f"Cannot reach {self._shown} ({last_line(cause)}). Check the URL, or {fix}."
                error = FlatnessError("server_unreachable", detail, 503)
            except FlatnessError as refusal:
                error = refusal
            failing_since = failing_since or time.monotonic()
            if not is_passing(error) or time.monotonic() + error.retry_after - failing_since >= self._retry_seconds():
                raise error
            time.sleep(max(pause, error.retry_after))
            pause = min(2 * pause, 1)

    def _retry_seconds(self) -> float:
        if self._patience is not None:
            return self._patience
        usual = 120 if self._has_answered else FIRST_CONTACT_SECONDS
        try:
            return float(os.environ.get("FLATNESS_RETRY_SECONDS") or usual)
        except ValueError:
            raise FlatnessError("invalid_setting", "FLATNESS_RETRY_SECONDS must be a number.") from None

    @property
    def _shown(self) -> httpx.URL:
        return self.url.copy_with(userinfo=b"")


def find_token(server: str) -> str | None:
    """FLATNESS_TOKEN, or else the token that a server on this machine made for itself."""
    token, url = os.environ.get("FLATNESS_TOKEN"), _address(server)
    if not token and _is_loopback(url.host):
        with suppress(OSError):
            return token_link(url.port or 80).read_text()
    return token


def _address(server: str) -> httpx.URL:
    with suppress(httpx.InvalidURL):
        url = httpx.URL(server.strip() if "://" in server else f"http://{server.strip()}")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise FlatnessError("invalid_setting", f"The server must be a URL such as {DEFAULT_SERVER}.")


def _trusted() -> ssl.SSLContext:
    try:
        return httpx.create_ssl_context()
    except OSError as error:
        raise FlatnessError("invalid_setting", f"SSL_CERT_FILE must be a PEM file ({last_line(error)}).") from None


def _seconds_until(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        seconds = (
            int(retry_after) if retry_after.isdigit() else parsedate_to_datetime(retry_after).timestamp() - time.time()
        )
        return max(seconds, 0)
    return 0


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _blocks(path: Path, on_block: OnBlock) -> Iterator[bytes]:
    with path.open("rb") as file:
        while block := file.read(2**20):
            yield block
            on_block()
