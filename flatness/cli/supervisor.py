"""`flatness serve`: the server and its workers as processes that start and end together."""

import os
import secrets
import signal
import subprocess
import sys
import threading
from typing import NoReturn

from flatness.machine import usable_cores
from flatness.service.gpus import usable_gpus
from flatness.service.logs import configure_logs
from flatness.service.settings import ServerSettings

STOP_SECONDS = 10


def command_for(package: str, *arguments: str) -> list[str]:
    """-P keeps a folder named `app` or `worker` in the user's project from being taken for ours."""
    return [sys.executable, "-P", "-m", package, *arguments]


def variables(**settings: object) -> dict[str, str]:
    return {f"FLATNESS_{name.upper()}": str(value) for name, value in settings.items() if value is not None}


def become(package: str, *arguments: str, **settings: object) -> NoReturn:
    os.execve(sys.executable, command_for(package, *arguments), os.environ | variables(**settings))


def supervise(workers: int | None, **given: object) -> int:
    """Run until a signal comes or the server ends. By default there is a worker per GPU, or else one on the CPU."""
    settings, stopping = ServerSettings.load(**given), threading.Event()
    configure_logs(settings)
    asked = os.environ.get("FLATNESS_DEVICE")
    devices = [asked] if asked else usable_gpus() if workers != 0 else []
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
            signal.signal(number, lambda *_: stopping.set())
    count = max(len(devices), 1) if workers is None else workers
    token = settings.worker_token.get_secret_value() if settings.worker_token else secrets.token_urlsafe(32)
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://{f'[{host}]' if ':' in host else host}:{settings.port}"

    def start(package: str, environment: dict[str, str]) -> subprocess.Popen[bytes]:
        # In groups of their own, so that Ctrl-C reaches only this process, which ends them in order.
        environment = environment | variables(parent=os.getpid())
        return subprocess.Popen(command_for(package), env=environment, stdin=subprocess.DEVNULL, start_new_session=True)

    def start_worker(number: int) -> subprocess.Popen[bytes]:
        device = asked or (devices[number] if number < len(devices) else "cpu")
        mine = variables(server=url, broker=settings.broker_url, token=token, device=device, database="")
        threads = {"OMP_NUM_THREADS": str(max(usable_cores() // count, 1))} if count > 1 else {}
        return start("worker", threads | dict(os.environ) | mine)

    settings.data_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
    server = start("app", os.environ | variables(**given, worker_token=token))
    running = [start_worker(number) for number in range(count)]
    try:
        while not stopping.wait(0.2) and server.poll() is None:
            # A worker that exits with 2 has said what is wrong with its settings, and would only say it again.
            if any(process.poll() == 2 for process in running):
                return 2
            running = [process if process.poll() is None else start_worker(n) for n, process in enumerate(running)]
        return 0 if stopping.is_set() else 2
    finally:
        _end(running)  # first, so that they can hand their jobs back
        _end([server])


def _end(processes: list[subprocess.Popen[bytes]]) -> None:
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()
