"""What `flatness doctor` examines."""

import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import flatness
from flatness.cli.supervisor import command_for, variables
from flatness.errors import named
from flatness.limits import GIB
from flatness.locations import data_folder
from flatness.machine import usable_cores
from flatness.service.broker import celery_for, fault_of

State = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    part: str
    state: State
    text: str


def examine(server: str | None, broker: str | None, device: str | None) -> Iterator[Finding]:
    tests: dict[str, Callable[[], tuple[State, str]]] = {
        "measuring": partial(_measuring, device),
        "confinement": _confinement,
        "disk": _disk,
    }
    if broker:
        tests["broker"] = partial(_broker, broker)
    if server:
        tests["server"] = partial(_server, server)
    for part, test in tests.items():
        try:
            yield Finding(part, *test())
        except Exception as error:
            yield Finding(part, "failed", str(named(error)))


def _measuring(device: str | None) -> tuple[State, str]:
    """The proof that a GPU worker gives at start. Its warnings and its error come on standard error."""
    environment = os.environ | variables(device=device)
    done = subprocess.run(command_for("worker.proof"), env=environment, capture_output=True, text=True)
    complaints = done.stderr.strip().splitlines()
    if done.returncode:
        return "failed", (complaints or [f"The trial ended with status {done.returncode}."])[-1].removeprefix("error: ")
    text = f"{done.stdout.strip()} Python {platform.python_version()}, {usable_cores()} cores."
    return "warning" if complaints else "ok", " ".join([text, *complaints])


def _confinement() -> tuple[State, str]:
    from flatness.service.confinement.process import obstacle  # Windows cannot import it

    if reason := obstacle():
        return "warning", f"A worker here runs only an admin's own uploads, as {reason}."
    return "ok", "Landlock and seccomp are available."


def _disk() -> tuple[State, str]:
    folder = data_folder().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    return "ok" if free > 2 * GIB else "warning", f"{free / GIB:.0f} GiB are free for {folder}."


def _broker(url: str) -> tuple[State, str]:
    fault = fault_of(celery_for(url))
    return ("failed", f"It does not answer ({fault}). Check the URL.") if fault else ("ok", "It answers.")


def _server(url: str) -> tuple[State, str]:
    with flatness.Client(url, retry_seconds=0) as client:
        client.connection.request("GET", "/readyz")
        workers = client.workers()
    devices = ", ".join(worker.device for worker in workers if worker.matches_server)
    others = ", ".join(worker.name for worker in workers if not worker.matches_server)
    advice = others and f" These have another engine than the server, and get no jobs: {others}. Upgrade them together."
    if not devices:
        return "failed", f"It is ready, but has no worker to run jobs. Start one with `flatness worker`.{advice}"
    return "warning" if others else "ok", f"It is ready and takes the token. Its workers are on {devices}.{advice}"
