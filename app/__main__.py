"""`python -m app [backup FOLDER | restore FOLDER]`, set by FLATNESS_* variables. The `flatness` commands start it."""

# ruff: noqa: E402
from flatness.machine import collect_rarely

collect_rarely()

import logging
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from types import FrameType

import uvicorn

from app.api import create_api
from app.http.problems import DATABASE_ERRORS
from app.operations.backup import back_up, restore
from app.services import Services
from flatness.errors import FlatnessError, exiting_on_errors, last_line
from flatness.locations import replacing, token_link
from flatness.service.confinement.process import die_with_parent
from flatness.service.logs import configure_logs
from flatness.service.settings import ServerSettings

log = logging.getLogger("app")


def serve(settings: ServerSettings) -> None:
    try:
        family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=2048)
    except OSError as error:
        raise FlatnessError(
            "invalid_setting",
            f"Cannot listen on {settings.host}:{settings.port} ({error.strerror}). Choose another --port.",
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    services = Services(settings)

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            services.endings.is_closing = True  # or long polls would hold the exit up
            super().handle_exit(sig, frame)

    # Any proxy is believed: the scheme shapes only the answer to that request, and the client's address is not used.
    config = uvicorn.Config(
        create_api(services),
        log_config=None,
        access_log=False,
        timeout_graceful_shutdown=3,
        timeout_keep_alive=75,
        forwarded_allow_ips="*",
    )
    log.info("Serving on http://%s:%d, with data in %s", settings.host, settings.port, settings.data_dir)
    if settings.token is None:
        log.info("The admin token is in %s", settings.data_dir / "token")
        with suppress(OSError), replacing(token_link(settings.port)) as draft:
            draft.symlink_to((settings.data_dir / "token").absolute())
    Server(config).run([listener])


def main(command: str = "serve", folder: str = "") -> None:
    settings = ServerSettings.load()
    configure_logs(settings)
    if settings.parent:
        die_with_parent(settings.parent, signal.SIGTERM)
    try:
        if command == "serve":
            serve(settings)
        else:
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no draft is left
            work, done = {"backup": (back_up, "Backed up"), "restore": (restore, "Restored")}[command]
            print(f"{done} {work(settings, Path(folder).absolute())}.")
    except DATABASE_ERRORS as error:
        cause = last_line(getattr(error, "orig", error))
        raise FlatnessError("database_unavailable", f"Cannot use the database ({cause}). Check --database.") from None


if __name__ == "__main__":
    with exiting_on_errors():
        main(*sys.argv[1:])
