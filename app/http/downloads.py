"""A stored file as a response."""

from typing import Any

from fastapi.responses import FileResponse

BYTES = "application/octet-stream"
A_FILE: dict[int | str, dict[str, Any]] = {200: {"content": {BYTES: {}}}}  # for the OpenAPI schema


class Download(FileResponse):
    """Stored files have no suffix, so their media type is `BYTES`."""

    chunk_size = 2**20  # each is a trip to a thread and back
