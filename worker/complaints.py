"""Warnings about a fault that lasts, and that the worker meets again every second."""

import logging
import time

QUIET_SECONDS = 600


class Complaints:
    def __init__(self, log: logging.Logger, **fields: str) -> None:
        self._log, self._fields = log, fields
        self._quiet_until: dict[tuple[str, object], float] = {}

    def make(self, about: str, error: Exception) -> None:
        kind = about, getattr(error, "code", type(error))
        if time.monotonic() >= self._quiet_until.get(kind, 0):
            self._quiet_until[kind] = time.monotonic() + QUIET_SECONDS
            self._log.warning("%s: %s", about, error, extra=self._fields)
