"""Answers that take long to make: plots, and whatever rests on many results.

They are made in processes of their own, as a thread would hold the GIL against every other request, and are cached.
"""

import asyncio
import hashlib
import multiprocessing
import os
import pickle
import signal
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request

from app.http.lanes import Lane
from app.storage.database import Database
from flatness.errors import FlatnessError
from flatness.machine import collect_rarely

PROCESSES, NICENESS = 2, 5
PATIENCE_SECONDS = 0.05
CACHED_BYTES = 128 * 2**20

# A function of a module, whose first argument is the database. The others must tell whenever its answer would change.
Recipe = Callable[..., bytes]


class Workshop:
    def __init__(self, database: Database, database_url: str) -> None:
        self._database, self._url, self._lane = database, database_url, Lane(PROCESSES)
        self._cached, self._lock, self._pool = OrderedDict[bytes, bytes](), threading.Lock(), cache(_new_pool)
        self._renewals: set[asyncio.Task[None]] = set()

    async def made(self, request: Request, recipe: Recipe, *arguments: Any, is_small: bool = False) -> bytes:
        if is_small:
            return await run_in_threadpool(recipe, self._database, *arguments)
        order = await run_in_threadpool(pickle.dumps, (recipe, arguments))
        key = hashlib.sha256(order).digest()
        # By the time of its turn, a request before it may have made the same.
        return self._recalled(key) or await self._lane.run(
            request, lambda _: self._recalled(key) or self._make(key, order)
        )

    async def made_lately(self, request: Request, topic: str, recipe: Recipe, *arguments: Any) -> bytes | None:
        """At once: what was last made on `topic`, if anything. If that is outdated, the new answer is begun."""
        key = topic.encode()

        async def renew() -> None:
            with suppress(ClientDisconnect, FlatnessError):  # the page will ask again
                self._keep(key, await self.made(request, recipe, *arguments))

        self._renewals.add(task := asyncio.create_task(renew()))
        task.add_done_callback(self._renewals.discard)
        await asyncio.wait([task], timeout=PATIENCE_SECONDS)
        return self._recalled(key)

    def close(self) -> None:
        for process in multiprocessing.active_children():
            process.terminate()
        if self._pool.cache_info().currsize:
            self._pool().shutdown(cancel_futures=True)

    def _recalled(self, key: bytes) -> bytes | None:
        with self._lock:
            if key in self._cached:
                self._cached.move_to_end(key)
            return self._cached.get(key)

    def _make(self, key: bytes, order: bytes) -> bytes:
        with self._lock:
            pool = self._pool()
        try:
            answer = pool.submit(_fill, self._url, order).result()
        except BrokenProcessPool:
            self._pool.cache_clear()
            raise FlatnessError("busy", "The process that was making this answer was killed. Try again.", 503) from None
        return self._keep(key, answer)

    def _keep(self, key: bytes, answer: bytes) -> bytes:
        with self._lock:
            self._cached[key] = answer
            while sum(map(len, self._cached.values())) > CACHED_BYTES:
                self._cached.popitem(last=False)
        return answer


def _new_pool() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"), _start)


def _start() -> None:
    def end_with_the_server(server: Any) -> None:
        server.join()
        os._exit(0)

    os.nice(NICENESS)
    collect_rarely()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_the_server, args=(multiprocessing.parent_process(),), daemon=True).start()


_opened = cache(Database)


def _fill(database_url: str, order: bytes) -> bytes:
    recipe, arguments = pickle.loads(order)
    answer: bytes = recipe(_opened(database_url), *arguments)
    return answer
