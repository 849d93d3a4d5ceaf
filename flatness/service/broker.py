"""Celery carries only wake-ups. The database says what there is to do, so a lost or repeated one does no harm."""

from pathlib import Path

from celery import Celery

from flatness.errors import FlatnessError

WAKE = "flatness.wake"
QUEUES = {"any": "flatness-any", "gpu": "flatness-gpu"}  # by the device that a job asks for
EMBEDDED = "filesystem://"


def celery_for(url: str) -> Celery:
    """`url` is Redis's, or `filesystem://FOLDER` for processes on one machine."""
    options: dict[str, object] = {"socket_timeout": 5, "socket_connect_timeout": 2, "socket_keepalive": True}
    transport = None
    if url.startswith(EMBEDDED):
        transport = "flatness.service.folder_transport:Transport"
        folder = Path(url.removeprefix(EMBEDDED))
        (folder / "messages").mkdir(parents=True, exist_ok=True)
        url, messages = f"{EMBEDDED}localhost", str(folder / "messages")
        options = {"data_folder_in": messages, "data_folder_out": messages, "control_folder": str(folder / "control")}
        options["polling_interval"] = 0.05
    elif not url.startswith(("redis://", "rediss://", "redis+socket://")):
        raise FlatnessError("invalid_setting", "The broker must be redis://HOST:PORT/0 or filesystem://FOLDER.")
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
    try:
        with celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except Exception:  # each transport has its own errors
        return False
    return True
