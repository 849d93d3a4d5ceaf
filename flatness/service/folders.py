"""Temporary folders that do not outlive a killed owner for long, and the file locks that tell."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOCK = ".lock"
SECONDS_TO_LOCK = 2  # that a new folder's owner is given


@contextmanager
def locked(file: Path, *, shared: bool = False, waits: bool = True) -> Iterator[None]:
    """Raises `BlockingIOError` if another holds it and this one never `waits`."""
    descriptor = os.open(file, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if waits else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


@contextmanager
def owned_folder(parent: Path, prefix: str = "") -> Iterator[Path]:
    folder = Path(tempfile.mkdtemp(prefix=prefix, dir=parent)).absolute()
    try:
        with locked(folder / LOCK):
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def remove_ownerless(parent: Path, prefix: str = "") -> None:
    for folder in parent.glob(f"{prefix}*"):
        with suppress(OSError):  # its owner lives, or has just removed it
            if folder.stat().st_mtime < time.time() - SECONDS_TO_LOCK:
                with locked(folder / LOCK, waits=False):
                    shutil.rmtree(folder)
