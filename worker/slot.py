"""The worker's side of its children: one is always ready, and each is watched while it runs its job."""

import math
import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from pydantic import ValidationError

from flatness.errors import FlatnessError, ProblemDetails, out_of_memory
from flatness.inputs import points
from flatness.inputs.checkpoints import checkpoint_format
from flatness.inputs.datasets import stored
from flatness.limits import OUTCOME_BYTES
from flatness.schema.leases import Claim, Outcome
from flatness.schema.results import Gain, Measurement, OnProgress, Provenance
from flatness.service.confinement.process import bare_environment, obstacle
from flatness.service.gpus import working_device
from flatness.service.settings import SlotSettings
from worker.messages import (
    AFTER_AN_EXPORT,
    CHECKPOINT,
    DATASET,
    FILES,
    POINTS,
    SCRATCH,
    Assignment,
    Message,
    scratch_bytes,
)

PRINTED_BYTES = 16 * 2**20
NICENESS = 5  # so that a server on the same cores still answers promptly
START_SECONDS = 300


class Crash(Exception):
    """The child ended without a result."""


class Slot:
    """Use it from the main thread only: a child dies with the thread that started the template."""

    def __init__(self, settings: SlotSettings, folder: Path) -> None:
        self._settings, self._folder = settings, folder
        self.device = working_device(settings.device)
        self.obstacle = obstacle() if settings.confine else "FLATNESS_CONFINE is off"  # to confining the children
        self.without: tuple[Gain, ...] = ()
        self.files, self._scratch = folder / FILES, folder / SCRATCH
        self.files.mkdir()
        self._scratch.mkdir()
        self._template: subprocess.Popen[bytes] | None = None
        self._child: _Child | None = None

    def prepare(self) -> None:
        """Have a child ready."""
        if self._child is not None and self._child.is_alive():
            return
        self._end_child()
        if self._template is None or self._template.poll() is not None:
            self._start_template()
        try:
            self._child = _Child(self._control)
            deadline = time.monotonic() + START_SECONDS
            while not any(self._child.messages(0.1)):
                if time.monotonic() > deadline:
                    raise Crash
        except (Crash, OSError, ValueError):
            raise Crash(f"The job's process could not start: {self._child and self._child.last_words()}") from None

    def run(self, claim: Claim, on_progress: OnProgress, check_wanted: Callable[[], None]) -> Outcome:
        """Raises `FlatnessError` if the job passes a limit. Call `clear` afterwards."""
        return _believable(self._answer(claim, on_progress, check_wanted).outcome, claim)

    def points_of(self, measurement: Measurement) -> Path:
        """The file that the child has left. The child is ended first, so that what is checked is what is sent."""
        self._dismiss_child()
        file = self._scratch / POINTS
        if file.is_symlink() or not file.is_file() or not points.belongs_to(file, measurement, self._image_shape()):
            raise _invalid_result()
        return file

    def run_trial(self) -> Provenance:
        """Raises `FlatnessError` unless the device finds what the CPU does. Call `clear` afterwards."""
        found = self._answer(None, lambda _: None, lambda: None).trial
        if isinstance(found, ProblemDetails):
            raise FlatnessError.from_problem(found)
        assert found is not None
        return found

    def clear(self) -> None:
        self._dismiss_child()
        # The folders themselves stay: the template's confinement names them.
        for path in (*self.files.iterdir(), *self._scratch.iterdir()):
            _remove(path)

    def close(self) -> None:
        self._end_child()
        if self._template is not None:
            self._template.kill()
            self._template.wait()
            self._control.close()
            self._template = None

    def _answer(self, claim: Claim | None, on_progress: OnProgress, check_wanted: Callable[[], None]) -> Message:
        self.prepare()
        child, started = self._child, time.monotonic()
        assert child is not None
        heard = started
        try:
            child.send(Assignment(claim=claim, without=self.without))
            while True:
                for message in child.messages(0.1):
                    if message.outcome or message.trial:
                        return message
                    if message.progress:
                        heard = time.monotonic()
                        on_progress(message.progress)
                check_wanted()
                self._check_limits(child, claim, time.monotonic() - started, time.monotonic() - heard)
        except (Crash, BrokenPipeError):
            words = child.last_words()
            raise Crash(f"Its process {_ending(self._end_child())}. {words}".strip()) from None

    def _start_template(self) -> None:
        self.close()
        self._control, theirs = socket.socketpair()
        settings = self._settings
        arguments = (
            os.getpid(),
            theirs.fileno(),
            self._folder,
            self.device,
            int(not self.obstacle),
            settings.job_memory_bytes,
        )
        with theirs:
            self._template = subprocess.Popen(
                [sys.executable, "-P", "-m", "worker.template", *map(str, arguments)],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                cwd=self.files,
                env=bare_environment(self._scratch),
                process_group=0,  # Ctrl-C is for the worker, which then hands the job back
            )
        os.setpriority(os.PRIO_PROCESS, self._template.pid, os.getpriority(os.PRIO_PROCESS, 0) + NICENESS)

    def _dismiss_child(self) -> None:
        self._end_child(AFTER_AN_EXPORT if _is_an_export(self.files / CHECKPOINT) else b".")

    def _image_shape(self) -> tuple[int, ...]:
        return stored.load(self.files / DATASET).contents.shape

    def _end_child(self, order: bytes = b".") -> int | None:
        child, self._child = self._child, None
        return child.end(order) if child else None

    def _check_limits(self, child: "_Child", claim: Claim | None, running: float, silent: float) -> None:
        settings = self._settings
        if running > settings.job_seconds:
            raise FlatnessError(
                "time_limit",
                f"The job ran for over {settings.job_seconds:g} s, the worker's FLATNESS_JOB_SECONDS. Ask for less.",
            )
        if silent > settings.stall_seconds:
            raise FlatnessError(
                "time_limit",
                f"One call of the model took over {settings.stall_seconds:g} s, the worker's FLATNESS_STALL_SECONDS. "
                "It seems to loop for ever.",
            )
        if child.memory() > settings.job_memory_bytes:
            raise self._out_of_memory(claim) if claim else out_of_memory()
        if child.printed > PRINTED_BYTES or _bytes_under(self._scratch) > scratch_bytes(claim):
            raise _too_much_output()

    def _out_of_memory(self, claim: Claim) -> FlatnessError:
        pixels = claim.task.settings.examples * math.prod(self._image_shape())
        return out_of_memory((self.files / CHECKPOINT).stat().st_size, pixels)


class _Child:
    def __init__(self, control: socket.socket) -> None:
        self._control, self._pending, self._tail, self.printed = control, bytearray(), b"", 0
        (orders, self._orders), (self._reports, reports), (self._output, output) = os.pipe(), os.pipe(), os.pipe()
        self._selector = selectors.DefaultSelector()
        for pipe in (self._reports, self._output):
            self._selector.register(pipe, selectors.EVENT_READ)
        try:
            socket.send_fds(control, [b"."], [orders, reports, output])
            self._process = psutil.Process(int(control.recv(32)))
        except (OSError, ValueError, psutil.Error):
            self._close()
            raise Crash from None
        finally:
            for pipe in (orders, reports, output):
                os.close(pipe)

    def is_alive(self) -> bool:
        with suppress(psutil.Error):
            return bool(self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE)
        return False

    def memory(self) -> int:
        with suppress(psutil.Error):
            return int(self._process.memory_info().rss)
        return 0

    def send(self, assignment: Assignment) -> None:
        os.write(self._orders, assignment.model_dump_json().encode() + b"\n")

    def messages(self, timeout: float) -> Iterator[Message]:
        for key, _ in self._selector.select(timeout):
            data = os.read(key.fd, 2**20)
            if key.fd == self._output:
                self.printed, self._tail = self.printed + len(data), (self._tail + data)[-1000:]
                if not data:
                    self._selector.unregister(key.fd)
                continue
            if not data:
                raise Crash
            self._pending += data
            if len(self._pending) > OUTCOME_BYTES:
                raise _too_much_output()
            if b"\n" in data:
                *lines, self._pending = self._pending.split(b"\n")
                yield from map(_parsed, lines)

    def last_words(self) -> str:
        with suppress(Crash, FlatnessError):
            list(self.messages(0))
        lines = self._tail.decode(errors="replace").strip().splitlines()
        return f"Its last output was {lines[-1][-300:]!r}." if lines else ""

    def end(self, order: bytes) -> int | None:
        """Its exit status, unless the template has gone too."""
        with suppress(psutil.Error):
            self._process.kill()
        self._close()
        with suppress(OSError, ValueError):
            self._control.sendall(order)
            return int(self._control.recv(32))
        return None

    def _close(self) -> None:
        self._selector.close()
        for pipe in (self._orders, self._reports, self._output):
            os.close(pipe)


def _is_an_export(file: Path) -> bool:
    with suppress(FlatnessError):
        return checkpoint_format(file) == "export"
    return False


def _parsed(line: bytearray) -> Message:
    try:
        return Message.model_validate_json(line)
    except ValidationError:
        raise _invalid_result() from None


def _believable(outcome: Outcome | None, claim: Claim) -> Outcome:
    if outcome is None:
        raise _invalid_result()
    results = [result for result in (outcome.measurement, outcome.landscape) if result]
    if len(results) + bool(outcome.error) != 1 or not all(
        each.settings.answers(claim.task.settings) for each in results
    ):
        raise _invalid_result()
    return outcome.model_copy(update={"attempt": claim.attempt, "retry": False})


def _invalid_result() -> FlatnessError:
    return FlatnessError("invalid_result", "The job's process sent something that is not this job's result.")


def _too_much_output() -> FlatnessError:
    return FlatnessError("output_limit", "The model printed or wrote too much. Export it without that code.")


def _ending(status: int | None) -> str:
    if status is None or status >= 0:
        return "ended without a result"
    hint = ", as when the machine runs out of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def _bytes_under(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                total += max(os.lstat(Path(parent, name)).st_size, 2**16)  # many empty files count too
    return total


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        path.chmod(0o700)
        for inner in path.iterdir():
            _remove(inner)
        path.rmdir()
    else:
        path.unlink()
