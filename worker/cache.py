"""Checkpoints and parts of datasets, in a folder that the workers of one machine share.

Each server and token has a folder of its own there. A file's name is its key, which starts with the hash that the
server knows it by, and then the hash of its content.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from flatness.service.folders import owned_folder, remove_ownerless

ABANDONED_SECONDS = 3600
HASH_LENGTH = 64


class Cache:
    def __init__(self, folder: Path, limit_bytes: int, owner: str) -> None:
        """`owner` names the server and the token."""
        self._files, self._slots, self._limit = folder / "files", folder / "slots", limit_bytes
        self._own = self._files / hashlib.sha256(owner.encode()).hexdigest()[:16]
        for part in (folder, self._files, self._slots):
            part.mkdir(parents=True, exist_ok=True, mode=0o700)

    def slot_folder(self) -> AbstractContextManager[Path]:
        """A folder for one worker. Those of workers that were killed are removed."""
        remove_ownerless(self._slots)
        return owned_folder(self._slots)

    def place(self, key: str, target: Path, download: Callable[[Path], str]) -> None:
        """Make `target` the file of that `key`. It is a hard link, so evicting the file does not take it from a job.

        `download` writes the file and returns its hash.
        """
        for cached in self._own.glob(f"{key}.*"):
            with suppress(OSError):
                target.hardlink_to(cached)
                if cached.suffix == f".{content_hash(target)}":
                    return target.touch()
            cached.unlink(missing_ok=True)
            target.unlink(missing_ok=True)
        cached = self._own / f"{key}.{download(target)}"
        with suppress(FileExistsError, FileNotFoundError):  # another worker has fetched it, or is tidying
            self._own.mkdir(exist_ok=True)
            cached.hardlink_to(target)
        return self._evict()

    def tidy(self, unwanted: Callable[[list[str]], Collection[str]]) -> None:
        """Drop the folders that no worker tidies any more, and this owner's files whose hashes are `unwanted`."""
        self._own.mkdir(parents=True, exist_ok=True)
        os.utime(self._own)
        for other in self._files.iterdir():
            with suppress(FileNotFoundError):  # another worker is doing the same
                if time.time() - other.stat().st_mtime > ABANDONED_SECONDS:
                    (shutil.rmtree if other.is_dir() else os.unlink)(other)
        files = list(self._own.iterdir())
        gone = unwanted(sorted({file.name[:HASH_LENGTH] for file in files}))
        for file in files:
            if file.name[:HASH_LENGTH] in gone:
                file.unlink(missing_ok=True)

    def _evict(self) -> None:
        with suppress(FileNotFoundError):  # another worker is doing the same
            total = 0
            for file in sorted(self._files.glob("*/*"), key=lambda file: -file.stat().st_mtime):
                if (total := total + file.stat().st_size) > self._limit:
                    file.unlink()


def content_hash(path: Path) -> str:
    """A failure is an `OSError`, as it is the worker's and not the user's."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
