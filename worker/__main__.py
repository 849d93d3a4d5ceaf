"""`python -m worker`, set by FLATNESS_* variables. `flatness worker` and `flatness serve` start it."""

# ruff: noqa: E402
from flatness.machine import collect_rarely

collect_rarely()

import itertools
import logging
import os
import re
import secrets
import signal
import socket
import threading
import time
import warnings
from contextlib import closing

from celery import Celery, signals
from celery.exceptions import SecurityWarning

from flatness.client.connection import Connection, is_passing
from flatness.errors import FlatnessError, exiting_on_errors
from flatness.revision import engine_revision
from flatness.schema.leases import WorkerInfo
from flatness.service.broker import QUEUES, WAKE, celery_for
from flatness.service.confinement.process import die_with_parent
from flatness.service.logs import configure_logs
from flatness.service.settings import WorkerSettings
from worker.cache import Cache
from worker.jobs import JobLoop
from worker.proof import prove
from worker.slot import Crash, Slot

log = logging.getLogger("worker")


def main() -> None:
    settings = WorkerSettings.load()
    configure_logs(settings)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # until Celery takes over
    if settings.parent:
        die_with_parent(settings.parent, signal.SIGTERM)
    host = re.sub("[^A-Za-z0-9.-]", "-", socket.gethostname())[:100]
    name = f"{host}:{os.getpid()}:{secrets.token_hex(2)}"
    celery = celery_for(settings.broker.get_secret_value())
    connection = Connection(settings.server, token := settings.token.get_secret_value(), retry_seconds=0)
    cache = Cache(settings.cache_dir / "worker", settings.cache_bytes, owner=f"{connection.url} {token}")
    with cache.slot_folder() as folder, closing(Slot(settings, folder)) as slot:
        if reason := slot.obstacle:
            log.warning("This worker cannot confine its jobs, as %s. It will run only an admin's own uploads.", reason)
        info = WorkerInfo(name=name, device=slot.device, confined=not slot.obstacle, engine=engine_revision())
        loop = JobLoop(info, connection, cache, slot)
        _start(slot, loop)
        log.info("The worker is ready, on %s, with the engine %s", info.device, info.engine, extra={"worker": name})
        threading.Thread(
            target=loop.keep_beating, args=(settings.heartbeat_file,), name="heartbeat", daemon=True
        ).start()
        threading.Thread(target=loop.keep_tidying, name="tidying", daemon=True).start()
        _consume(celery, loop, info.device)


def _consume(celery: Celery, loop: JobLoop, device: str) -> None:
    """Until a signal comes. The solo pool runs tasks in this thread, so that a signal reaches a running job."""

    def wake(**_: object) -> None:
        loop.drain()

    warnings.filterwarnings("ignore", category=SecurityWarning)  # about root: no task takes data, and jobs are confined
    celery.task(name=WAKE)(wake)
    signals.worker_ready.connect(wake, weak=False)
    signals.worker_shutting_down.connect(lambda **_: loop.stopping.set(), weak=False)
    signals.setup_logging.connect(lambda **_: None, weak=False)  # Celery then leaves the logs as they are
    queues = list(QUEUES.values()) if device != "cpu" else [QUEUES["any"]]
    without = dict.fromkeys(("without_gossip", "without_mingle", "without_heartbeat"), True)
    celery.Worker(pool="solo", concurrency=1, queues=queues, quiet=True, redirect_stdouts=False, **without).start()


def _start(slot: Slot, loop: JobLoop) -> None:
    """A wrong device or token ends the worker now. A server that is not up yet is waited for."""
    if slot.device != "cpu":
        log.info("%s", prove(slot))
    try:
        slot.prepare()
    except Crash as crash:
        raise FlatnessError("worker_failed", f"This worker cannot run jobs on {slot.device}. {crash}") from None
    for attempt in itertools.count(1):
        try:
            loop.beat()
            break
        except FlatnessError as error:
            if not is_passing(error):
                raise
            if attempt % 50 == 0:
                log.warning("Waiting for the server: %s", error)
        time.sleep(0.2)


if __name__ == "__main__":
    with exiting_on_errors():
        main()
