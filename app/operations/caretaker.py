"""What the server does unasked: requeue lapsed jobs, repeat lost wake-ups, and judge checks that a crash left."""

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
            # Nobody could renew a lease while this server or its database was away. Give them the time to.
            if time.monotonic() - reachable_since > services.settings.lease_seconds:
                services.leases.requeue_lapsed()
            services.checks.advance()
            _wake_idle_workers(services)
        except DATABASE_ERRORS:
            reachable_since = time.monotonic()
        except Exception:  # the next round must still happen
            log.exception("The caretaker's round failed")


def _wake_idle_workers(services: Services) -> None:
    queued = services.leases.queued()
    idle = [worker for worker in services.leases.workers() if not worker.busy] if queued else []
    # Wake them all: one that may not run what is queued would otherwise take the wake-up from one that may.
    for device in queued:
        services.wakeups.send(device, sum(device == "any" or worker.device != "cpu" for worker in idle))
