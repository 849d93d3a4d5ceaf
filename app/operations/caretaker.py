"""What the server does unasked: requeue lapsed jobs, repeat lost wake-ups, see that no work is left behind, sweep."""

import itertools
import logging
import threading
import time

from app.http.problems import DATABASE_ERRORS
from app.services import Services
from app.storage.tables import now

SECONDS_BETWEEN_ROUNDS = 1
ROUNDS_BETWEEN_SWEEPS = 10
PAUSE_SECONDS = 3  # between two rounds, which means that this server or its database was frozen

log = logging.getLogger(__name__)


def take_care(services: Services, stopping: threading.Event) -> None:
    reachable_since = last_round = time.monotonic()
    for number in itertools.count():
        if stopping.wait(SECONDS_BETWEEN_ROUNDS):
            return
        try:
            began = now()
            with services.database.write():  # whatever holds renewals up holds the round up here
                pass
            if time.monotonic() - last_round > PAUSE_SECONDS:
                reachable_since = time.monotonic()
            # No worker could be heard while this server or its database was away. Give them time.
            if time.monotonic() - reachable_since > services.settings.lease_seconds:
                services.leases.requeue_lapsed(began)
                services.checks.move_stranded()
            services.advance()
            _wake_idle_workers(services)
            if number % ROUNDS_BETWEEN_SWEEPS == 0:
                services.files.sweep(services.database)
        except DATABASE_ERRORS:
            reachable_since = time.monotonic()
        except Exception:  # the next round must still happen
            log.exception("The caretaker's round failed")
        last_round = time.monotonic()


def _wake_idle_workers(services: Services) -> None:
    queued = services.leases.queued()
    idle = [worker for worker in services.leases.serving() if not worker.busy] if queued else []
    # Wake them all: one that may not run what is queued would otherwise take the wake-up from one that may.
    for device in queued:
        services.wakeups.send(device, sum(device == "any" or worker.device != "cpu" for worker in idle))
