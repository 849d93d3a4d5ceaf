"""This process's place in distributed training. Nothing here talks to another rank."""

from contextlib import suppress
from typing import Any

from torch import distributed


def is_first_rank() -> bool:
    return not _is_distributed() or distributed.get_rank() == 0


def seconds_that_others_wait() -> float | None:
    """Before a collective times out. None if this process trains alone, or its backend does not tell."""
    if _is_distributed():
        world: Any = distributed.group.WORLD
        with suppress(AttributeError, RuntimeError, ValueError):
            return float(min(world._get_backend(kind).options._timeout for kind in world._device_types).total_seconds())
    return None


def _is_distributed() -> bool:
    return distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1
