"""Progress, and an estimate of the time left, from the passes that a job has made."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from flatness.engine.runner.executors import Want
from flatness.schema.results import OnProgress, Progress

COST = {Want.LOGITS: 0.5, Want.INPUT_GRADIENT: 1.0, Want.BOTH_GRADIENTS: 1.5}
SECONDS_BETWEEN_REPORTS = 0.1


class Meter:
    """Work is counted in gradient passes of the whole sample. Searches adapt, so a stage's share is a guess."""

    def __init__(self, examples: int, on_progress: OnProgress | None) -> None:
        self._examples, self._on_progress = examples, on_progress
        self._stage, self._planned = "probing the model", 0.0
        self._finished = self._expected = self._done = self._spent = self._fraction = 0.0
        self._started = self._reported = time.monotonic()

    def plan(self, passes: float) -> None:
        self._planned, self._spent, self._started = passes, 0.0, time.monotonic()

    @contextmanager
    def stage(self, name: str, passes: float) -> Iterator[None]:
        self._stage, self._expected, self._done = name, passes, 0.0
        self._report()
        yield
        self._finished += self._expected

    def expect(self, passes: float) -> None:
        """The present stage now looks like taking `passes` in all."""
        self._planned += passes - self._expected
        self._expected = passes

    def expect_later(self, passes: float) -> None:
        """The stages that have not begun now look like taking `passes`."""
        self._planned = self._finished + passes

    def count(self, want: Want, examples: int) -> None:
        self._done += COST[want] * examples / self._examples
        self._spent += COST[want] * examples / self._examples
        if time.monotonic() - self._reported > SECONDS_BETWEEN_REPORTS:
            self._report()

    def _report(self) -> None:
        self._reported = time.monotonic()
        if self._on_progress is None:
            return
        left = self._planned - self._finished - min(self._done, 0.95 * self._expected)
        seconds = None
        if left > 0 and self._spent:
            self._fraction = max(self._fraction, self._spent / (self._spent + left))
            seconds = round(left * (self._reported - self._started) / self._spent, 1)
        self._on_progress(Progress(stage=self._stage, fraction=self._fraction, seconds_left=seconds))


def part_of(on_progress: OnProgress | None, name: str, number: int, parts: int) -> OnProgress | None:
    """Report one of several equal `parts` as progress of the whole."""
    if on_progress is None:
        return None
    return lambda progress: on_progress(progress.as_part(name, number, parts))
