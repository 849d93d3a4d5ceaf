"""Send wake-ups from a thread of their own, so that no request waits for the broker."""

import logging
import threading
from collections import Counter

from flatness.errors import last_line
from flatness.service.broker import QUEUES, WAKE, celery_for, is_reachable

MOST_AT_ONCE = 256

log = logging.getLogger(__name__)


class Wakeups:
    def __init__(self, broker_url: str) -> None:
        self._celery = celery_for(broker_url)
        self._wanted: Counter[str] = Counter()
        self._changed = threading.Condition()
        self._is_open = True
        threading.Thread(target=self._send_all, name="wakeups", daemon=True).start()

    def send(self, device: str, count: int = 1) -> None:
        with self._changed:
            self._wanted[device] = min(self._wanted[device] + count, MOST_AT_ONCE)
            self._changed.notify()

    def is_reachable(self) -> bool:
        return is_reachable(self._celery)

    def close(self) -> None:
        with self._changed:
            self._is_open = False
            self._changed.notify()

    def _send_all(self) -> None:
        while self._is_open:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted.total() or not self._is_open)
                wanted, self._wanted = self._wanted, Counter()
            try:
                for device in wanted.elements():
                    self._celery.send_task(WAKE, queue=QUEUES[device])
            except Exception as error:  # each transport has its own errors, and the caretaker will ask again
                log.warning("The broker is unavailable: %s", last_line(error))
