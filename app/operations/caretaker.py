"""What the server does unasked: requeue lapsed jobs, repeat lost wake-ups, and see that no check is left behind."""

import logging
import threading
import time

from app.http.problems import DATABASE_ERRORS
from app.services import Services

SECONDS_BETWEEN_ROUNDS = 1

log = logging.getLogger(__name__)


def take_care(services: Services, stopping: threading.Event) -> None:
    reachable_since = time.monotonic()
    while not stopping.wait(SECONDS_BETWEEN_ROUNDS):
        try:
            # No worker could be heard while this server or its database was away. Give them time.
            if time.monotonic() - reachable_since > services.settings.lease_seconds:
                services.leases.requeue_lapsed()
                services.checks.move_stranded()
            services.checks.advance()
            _wake_idle_workers(services)
        except DATABASE_ERRORS:
            reachable_since = time.monotonic()
        except Exception:  # the next round must still happen
            log.exception("The caretaker's round failed")


def _wake_idle_workers(services: Services) -> None:
    queued = services.leases.queued()
    idle = [worker for worker in services.leases.serving() if not worker.busy] if queued else []
    # Wake them all: one that may not run what is queued would otherwise take the wake-up from one that may.
    for device in queued:
        services.wakeups.send(device, sum(device == "any" or worker.device != "cpu" for worker in idle))
