"""Celery's filesystem transport, made safe for processes that write and read at the same moment."""

import time
import uuid
from pathlib import Path
from queue import Empty
from typing import Any

from kombu.exceptions import ChannelError
from kombu.transport import filesystem
from kombu.utils.json import dumps

from flatness.locations import replacing


class Channel(filesystem.Channel):
    def _put(self, queue: str, payload: Any, **_: Any) -> None:  # type: ignore[override]
        # kombu writes in place, so a worker could take the empty file, and would die of it.
        with replacing(Path(self.data_folder_out, f"{time.time_ns()}_{uuid.uuid4()}.{queue}.msg")) as draft:
            draft.write_text(dumps(payload))

    def _get(self, queue: str, timeout: float | None = None) -> Any:
        try:
            return super()._get(queue)
        except (ValueError, ChannelError):  # another worker has it, or a power cut emptied it
            raise Empty from None


class Transport(filesystem.Transport):
    Channel = Channel
