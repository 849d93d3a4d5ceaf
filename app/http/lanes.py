"""Who gets a thread. Heavy work waits for its turn without one, and leases have threads of their own."""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import anyio
from anyio.to_thread import run_sync
from starlette.requests import ClientDisconnect, Request

from flatness.errors import FlatnessError

Value = TypeVar("Value")

ORDINARY_THREADS = 24
MOST_WAITING = 100  # of one project, in one lane

_urgent = anyio.CapacityLimiter(8)


async def urgently(work: Callable[..., Value], *arguments: Any) -> Value:
    """For what is always brief, and must not wait behind anything that users ask for."""
    return await run_sync(work, *arguments, limiter=_urgent)


class Lane:
    """So many pieces of work at a time, and one of each project, so that projects take turns."""

    def __init__(self, width: int) -> None:
        self._threads = anyio.CapacityLimiter(width)
        self._turns: dict[str, anyio.Lock] = defaultdict(anyio.Lock)
        self._waiting = Counter[str]()

    async def run(self, request: Request, work: Callable[[threading.Event], Value]) -> Value:
        """`work` gets an event that is set if the caller goes. If it has not begun by then, it never does."""
        project, gone = request.state.caller.project, threading.Event()
        if self._waiting[project] >= MOST_WAITING:
            raise FlatnessError("busy", f"The project has {MOST_WAITING} such requests waiting. Try again later.", 429)

        async def watch() -> None:
            while (await request.receive())["type"] != "http.disconnect":
                pass
            gone.set()
            scope.cancel()

        self._waiting[project] += 1
        with anyio.CancelScope() as scope:
            watcher = asyncio.create_task(watch())
            try:
                async with self._turns[project]:
                    return await run_sync(work, gone, limiter=self._threads)
            finally:
                self._waiting[project] -= 1
                watcher.cancel()
        raise ClientDisconnect
