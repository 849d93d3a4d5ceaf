"""No measurement is worth a training run, so failures are told and not raised. A warning could be made an error."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from flatness.engine.ranks import seconds_that_others_wait
from flatness.errors import last_line, named
from flatness.schema.studies import StudiedCheckpoint

logger = logging.getLogger("flatness")


@contextmanager
def recording_failure(epoch: StudiedCheckpoint) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("flatness: %s failed.", epoch.name, exc_info=True)
        epoch.error = named(error).problem


@contextmanager
def survived(loss: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.warning("flatness: %s (%s: %s).", loss, type(error).__name__, last_line(error))


@contextmanager
def watching_the_timeout() -> Iterator[None]:
    """The other ranks wait in their next collective, whose error would not name the cause."""
    if (seconds := seconds_that_others_wait()) is None:
        yield
        return
    advice = (
        f"flatness: the other ranks give up after {seconds:g} s, and measuring has held rank 0 for half of that. Use a "
        "`server`, fewer `examples`, or a longer `timeout` in `init_process_group` or `DDPStrategy`."
    )
    timer = threading.Timer(seconds / 2, logger.warning, [advice])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
