"""What `flatness doctor` examines."""

import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from typing import Literal, NamedTuple

import flatness
from flatness.errors import named
from flatness.limits import GIB
from flatness.locations import data_folder
from flatness.machine import usable_cores
from flatness.service.broker import celery_for, is_reachable
from flatness.service.confinement.process import obstacle

State = Literal["ok", "warning", "failed"]


class Finding(NamedTuple):
    part: str
    state: State
    text: str


def examine(server: str | None, broker: str | None) -> Iterator[Finding]:
    tests: dict[str, Callable[[], tuple[State, str]]] = {
        "measuring": _measuring,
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


def _measuring() -> tuple[State, str]:
    """A whole measurement of a tiny model, on the default device."""
    import torch

    model = torch.nn.Sequential(torch.nn.Conv2d(1, 4, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(144, 2))
    data = torch.rand(8, 1, 8, 8), torch.arange(8) % 2
    where = flatness.measure(model, data, allow_chance=True, normalize="none").provenance
    text = f"Python {platform.python_version()}, torch {torch.__version__}, {where.device}, {usable_cores()} cores."
    return ("ok", text) if where.lowered else ("warning", f"{text} Models cannot be lowered here, so jobs are slower.")


def _confinement() -> tuple[State, str]:
    if reason := obstacle():
        return "warning", f"A worker here runs only an admin's own uploads, as {reason}."
    return "ok", "Landlock and seccomp are available."


def _disk() -> tuple[State, str]:
    folder = data_folder().absolute()
    free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
    return "ok" if free > 2 * GIB else "warning", f"{free / GIB:.0f} GiB are free for {folder}."


def _broker(url: str) -> tuple[State, str]:
    return ("ok", "It answers.") if is_reachable(celery_for(url)) else ("failed", "It does not answer. Check the URL.")


def _server(url: str) -> tuple[State, str]:
    with flatness.Client(url, retry_seconds=0) as client:
        client.connection.request("GET", "/readyz")
        devices = [worker.device for worker in client.workers()]
    if not devices:
        return "failed", "It is ready, but no worker is alive. Start one with `flatness worker`."
    return "ok", f"It is ready and takes the token. Its workers are on {', '.join(devices)}."
