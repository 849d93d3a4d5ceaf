"""Logs as text for a terminal, or as one JSON object a line for a collector."""

import json
import logging
from datetime import UTC, datetime

from flatness.service.settings import Environment

FIELDS = ("job", "attempt", "worker", "project", "code")  # given with `extra=`


class Formatter(logging.Formatter):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        time, message = datetime.fromtimestamp(record.created, UTC), super().format(record)
        fields = {name: getattr(record, name) for name in FIELDS if getattr(record, name, None) is not None}
        if self._as_json:
            head = {"time": time.isoformat(), "level": record.levelname.lower(), "logger": record.name}
            return json.dumps({**head, "message": message, **fields})
        details = "".join(f" {name}={value}" for name, value in fields.items())
        return f"{time.astimezone():%H:%M:%S} {record.levelname.lower():7} {message}{details}"


def configure_logs(settings: Environment) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(settings.log_format == "json"))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("app", "worker", "flatness"):
        logging.getLogger(package).setLevel(settings.log_level.upper())
