"""Long polling that holds no thread and no connection to the database."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from starlette.concurrency import run_in_threadpool

from flatness.schema.service import Work

AnyWork = TypeVar("AnyWork", bound=Work)

RECHECK_SECONDS = 1  # for an end that another server recorded


class Endings:
    def __init__(self) -> None:
        self.is_closing = False
        self._waiting: dict[str, set[tuple[asyncio.AbstractEventLoop, asyncio.Event]]] = defaultdict(set)

    def announce(self, *identifiers: str) -> None:
        """From any thread, after the commit."""
        for identifier in identifiers:
            for loop, event in list(self._waiting.get(identifier, ())):
                loop.call_soon_threadsafe(event.set)

    async def wait(self, identifier: str, read: Callable[[], AnyWork], seconds: float) -> AnyWork:
        """What `read` gives once it is finished, or after `seconds`."""
        loop, event = waiter = asyncio.get_running_loop(), asyncio.Event()
        deadline = loop.time() + seconds
        self._waiting[identifier].add(waiter)
        try:
            while True:
                event.clear()
                work = await run_in_threadpool(read)
                if work.is_finished or self.is_closing or loop.time() >= deadline:
                    return work
                with suppress(TimeoutError):
                    await asyncio.wait_for(event.wait(), min(RECHECK_SECONDS, deadline - loop.time()))
        finally:
            self._waiting[identifier].remove(waiter)
            if not self._waiting[identifier]:
                del self._waiting[identifier]
