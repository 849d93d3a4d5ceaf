"""Celery carries only wake-ups. The database says what there is to do, so a lost or repeated one does no harm."""

import os
import re
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, urlencode, urlsplit

from celery import Celery

from flatness.errors import FlatnessError, last_line
from flatness.service.urls import with_quoted_password

WAKE = "flatness.wake"
QUEUES = {"any": "flatness-any", "gpu": "flatness-gpu"}  # by the device that a job asks for
EMBEDDED = "filesystem://"
VERIFIED = {"ssl_cert_reqs": "required", "ssl_check_hostname": "true"}


def celery_for(url: str) -> Celery:
    """`url` is Redis's, or `filesystem://FOLDER` for processes on one machine."""
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # Celery prefers them to what it is given
    options: dict[str, object] = {"socket_timeout": 5, "socket_connect_timeout": 2, "socket_keepalive": True}
    transport = None
    if url.startswith(EMBEDDED):
        transport = "flatness.service.folder_transport:Transport"
        folder = Path(url.removeprefix(EMBEDDED))
        (folder / "messages").mkdir(parents=True, exist_ok=True)
        url, messages = f"{EMBEDDED}localhost", str(folder / "messages")
        options = {"data_folder_in": messages, "data_folder_out": messages, "control_folder": str(folder / "control")}
        options["polling_interval"] = 0.05
    else:
        url = _redis_url(with_quoted_password(url))
        # An acknowledgement that failed while Redis was down would hold the worker's one prefetch for ever.
        options["ack_emulation"] = False
    celery = Celery("flatness", broker=url, set_as_current=False)
    celery.conf.update(
        broker_transport=transport,
        broker_transport_options=options,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_ignore_result=True,
        task_publish_retry=False,
        task_default_queue=QUEUES["any"],
        # With these two, a busy worker takes no wake-up from an idle one.
        task_acks_late=True,
        worker_prefetch_multiplier=1,
        worker_enable_remote_control=False,
        worker_cancel_long_running_tasks_on_connection_loss=False,
    )
    return celery


def is_reachable(celery: Celery) -> bool:
    return fault_of(celery) is None


def fault_of(celery: Celery) -> str | None:
    try:
        with celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception as error:  # each transport has its own errors
        return last_line(error)
    return None


def _redis_url(url: str) -> str:
    """Checked here, since Celery's complaints quote the URL. Left to itself, it would accept any certificate."""
    if url.startswith("redis+socket://"):
        return url
    with suppress(ValueError):
        parts = urlsplit(url)
        query = (VERIFIED if parts.scheme == "rediss" else {}) | dict(parse_qsl(parts.query))
        if query.get("ssl_cert_reqs", "none") not in ("required", "none", "CERT_REQUIRED", "CERT_NONE"):
            raise FlatnessError("invalid_setting", "The broker's ssl_cert_reqs must be `required` or `none`.")
        if url.startswith(("redis://", "rediss://")) and parts.port != 0 and re.fullmatch("/?[0-9]*", parts.path):
            return f"{parts.scheme}://{parts.netloc}{parts.path}?{urlencode(query)}".removesuffix("?")
    raise FlatnessError(
        "invalid_setting", "The broker must be redis://[:PASSWORD@]HOST:PORT/0, rediss://... or filesystem://FOLDER."
    )
