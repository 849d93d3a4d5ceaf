"""A real service on this machine, as separate processes that can each be killed. The tests use it too."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import httpx
import psutil

from flatness.cli.supervisor import variables
from flatness.client.client import Client

TOKEN = "the-admin-token"


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def eventually(condition: Callable[[], Any], seconds: float = 60) -> Any:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} did not hold within {seconds} s")
        time.sleep(0.05)
    return result


def postgres_programs() -> Path | None:
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), shutil.which("initdb")][0]
    return Path(found).parent if found else None


class Part:
    """A program that can be started again."""

    def __init__(self, command: list[Any], log: Path, **popen: Any) -> None:
        self._command, self.log, self._popen = [*map(str, command)], log, popen
        self.start()

    def start(self) -> None:
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                self._command, stdout=log, stderr=log, stdin=subprocess.DEVNULL, **self._popen
            )

    def descendants(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return list(psutil.Process(self.process.pid).children(recursive=True))
        return []

    @contextmanager
    def frozen(self) -> Iterator[None]:
        processes = [psutil.Process(self.process.pid), *self.descendants()]
        for process in processes:
            with suppress(psutil.Error):
                process.suspend()
        try:
            yield
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.resume()

    def kill(self, *, with_descendants: bool = False) -> None:
        others = self.descendants() if with_descendants else []
        self.process.kill()
        for other in others:
            with suppress(psutil.Error):
                other.kill()
        self.process.wait()


class Cluster:
    """`settings` are FLATNESS_* variables, for the server and every worker."""

    def __init__(self, *, redis: bool = False, postgres: bool = False, **settings: object) -> None:
        self.folder, self.port, self.parts = Path(tempfile.mkdtemp(prefix="flatness-")), free_port(), dict[str, Part]()
        self.url, self.data_dir = f"http://127.0.0.1:{self.port}", self.folder / "data"
        self.broker = self._start_redis() if redis else f"filesystem://{self.data_dir}/broker"
        self.database = self._start_postgres() if postgres else None
        self._settings = {"token": TOKEN, "cache_dir": self.folder / "cache", "database": self.database} | settings
        self.client = Client(self.url, TOKEN)
        self.http = httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {TOKEN}"}, timeout=120, verify=False
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for part in reversed(self.parts.values()):
            part.kill(with_descendants=True)
        self.client.connection.close()
        self.http.close()
        shutil.rmtree(self.folder, ignore_errors=True)

    def environment(self, **settings: object) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FLATNESS_")}
        return inherited | variables(strict=os.environ.get("FLATNESS_STRICT")) | variables(**self._settings | settings)

    def serve(self, workers: int = 1, environment: dict[str, str] | None = None) -> Self:
        """`flatness serve`. Without workers the server runs bare, so that it is the process that `kill` kills."""
        settings = self.environment(port=self.port, data_dir=self.data_dir, broker=self.broker, workers=workers)
        command = [sys.executable, "-m", *(("flatness", "serve") if workers else ("app",))]
        self.start("server", command, env=settings | (environment or {}))
        self.await_server()
        eventually(lambda: not workers or len(self.client.workers()) >= workers)
        return self

    def await_server(self) -> None:
        def answers() -> bool:
            if self.parts["server"].process.poll() is not None:
                raise RuntimeError(self.parts["server"].log.read_text())
            with suppress(httpx.TransportError):
                return self.http.get("/healthz").is_success
            return False

        eventually(answers)

    def add_worker(
        self, name: str = "worker", threads: int | None = None, server: str = "", **settings: object
    ) -> Part:
        command = [sys.executable, "-m", "flatness", "worker", "--server", server or self.url, "--broker", self.broker]
        cores = {"OMP_NUM_THREADS": str(threads)} if threads else {}
        return self.start(name, command, env=self.environment(**settings) | cores)

    def start(self, name: str, command: list[Any], **popen: Any) -> Part:
        self.parts[name] = Part(command, self.folder / f"{name}.log", **popen)
        return self.parts[name]

    def _start_redis(self) -> str:
        port = free_port()
        self.start("redis", ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", self.folder])
        return f"redis://127.0.0.1:{port}/0"

    def _start_postgres(self) -> str:
        programs, port, home = postgres_programs() or Path(), free_port(), self.folder / "postgres"
        home.mkdir()
        user: Any = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user:
            self.folder.chmod(0o711)
            shutil.chown(home, "nobody")
        create = [str(programs / "initdb"), "-D", str(home), "-U", "flatness", "-E", "UTF8", "--no-locale", "--no-sync"]
        subprocess.run(create, check=True, capture_output=True, cwd=home, **user)
        command = [programs / "postgres", "-D", home, "-p", port, "-h", "127.0.0.1", "-k", ""]
        self.start("postgres", command, cwd=home, **user)
        ready = [str(programs / "pg_isready"), "-h", "127.0.0.1", "-p", str(port), "-U", "flatness"]
        eventually(lambda: subprocess.run(ready, capture_output=True).returncode == 0)
        return f"postgresql://flatness@127.0.0.1:{port}/postgres"
