"""Stream a request's file to disk, from a multipart form or from the raw body."""

import hashlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from app.storage.files import Files
from flatness.errors import FlatnessError, disk_full

BLOCK = 2**20
_BINARY = {"type": "string", "format": "binary"}
# For the OpenAPI schema: a declared `UploadFile` would be read before the caller's role is checked.
UPLOAD_BODY: dict[str, Any] = {
    "requestBody": {
        "required": True,
        "content": {
            "multipart/form-data": {
                "schema": {"type": "object", "properties": {"file": _BINARY}, "required": ["file"]}
            },
            "application/octet-stream": {"schema": _BINARY},
        },
    }
}


class Upload(NamedTuple):
    path: Path
    sha256: str
    filename: str | None


async def receive(request: Request, path: Path, files: Files, limit: int) -> Upload:
    def admit(size: int, to_write: int) -> None:
        if size > limit:
            raise FlatnessError(
                "upload_too_large", f"The upload is over {limit} bytes, the server's FLATNESS_MAX_UPLOAD_BYTES.", 413
            )
        if not files.has_room(to_write):
            raise disk_full()

    declared = int(request.headers.get("content-length", 0))
    admit(declared, declared)
    kind, options = parse_options_header(request.headers.get("content-type", ""))
    with path.open("wb") as file:
        try:
            sink = _Form(file, options.get(b"boundary", b"")) if kind == b"multipart/form-data" else _Raw(file)
            block, size = bytearray(), 0
            async for chunk in request.stream():
                block += chunk
                if len(block) >= BLOCK or not chunk:  # the stream ends with an empty chunk
                    admit(size := size + len(block), len(block))
                    await run_in_threadpool(sink.take, bytes(block))
                    block.clear()
        except FormParserError as error:
            raise _bad_form(f"The multipart body is malformed ({error}).") from None
    if not sink.is_complete:
        raise _bad_form("The form has no complete field named `file`.")
    return Upload(path, sink.digest.hexdigest(), sink.filename)


class _Raw:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.digest, self.is_complete = file, hashlib.sha256(), True
        self.filename: str | None = None

    def take(self, data: bytes) -> None:
        self._file.write(data)
        self.digest.update(data)


class _Form(_Raw):
    def __init__(self, file: BinaryIO, boundary: bytes) -> None:
        super().__init__(file)
        self._header, self._is_file, self._parts, self.is_complete = b"", False, 0, False
        callbacks: Any = {
            "on_header_field": self._header_text,
            "on_header_value": self._header_text,
            "on_header_end": self._header_end,
            "on_part_data": self._data,
            "on_part_end": self._part_end,
        }
        self._parser = MultipartParser(boundary, callbacks)

    def take(self, data: bytes) -> None:
        self._parser.write(data)

    def _header_text(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]
        if len(self._header) > 8192:
            raise _bad_form("A part's header is too long.")

    def _header_end(self) -> None:
        header, self._header = self._header, b""
        if header.lower().startswith(b"content-disposition"):
            _, options = parse_options_header(header)
            self._is_file = options.get(b"name") == b"file"
            if self._is_file and self.is_complete:
                raise _bad_form("The form has more than one `file`.")
            if self._is_file:
                self.filename = options.get(b"filename", b"").decode(errors="replace")

    def _data(self, data: bytes, start: int, end: int) -> None:
        if self._is_file:
            super().take(data[start:end])

    def _part_end(self) -> None:
        self.is_complete, self._is_file, self._parts = self.is_complete or self._is_file, False, self._parts + 1
        if self._parts > 100:
            raise _bad_form("The form has over 100 fields.")


def _bad_form(finding: str) -> FlatnessError:
    return FlatnessError("invalid_request", f"{finding} Send one file, as with `curl -F file=@model.pt`.", 400)
