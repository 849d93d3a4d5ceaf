"""Where things are kept on this machine, and how they are written so that a crash leaves no half of a file."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from platformdirs import user_cache_path, user_data_path


def cache_folder() -> Path:
    """For what can be made again: built-in datasets, and baselines' measurements."""
    return Path(os.environ.get("FLATNESS_CACHE_DIR") or user_cache_path("flatness"))


def data_folder() -> Path:
    """A server's database and files."""
    return Path(os.environ.get("FLATNESS_DATA_DIR") or user_data_path("flatness"))


def token_link(port: int) -> Path:
    """A link to the token of the server that listens on this port, wherever its data folder is."""
    return cache_folder() / "servers" / str(port)


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `target` once it is complete."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        yield draft
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
