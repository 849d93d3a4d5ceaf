"""Who does a command's work: the library here, or with --server a server."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import flatness
from flatness.cli.display import progress_bar
from flatness.cli.options import (
    given,
    writable,
)
from flatness.errors import printable
from flatness.reports.plots.formats import plot_format
from flatness.schema.datasets import decoding_in, settings_in
from flatness.schema.settings import Options
from flatness.subjects import Subjects


@contextmanager
def working(
    job: str,
    server: str | None,
    kind: type[Options],
    options: dict[str, Any],
    device: str | None,
    plot: Path | None,
    models: list[str],
) -> Iterator[partial[Any]]:
    """The library's function, or the client's method. What can be refused at once is, before torch is imported."""
    chosen = given(options)
    subjects = Subjects([], chosen)
    settings_in(kind, subjects.options)
    decoding_in(subjects.options)
    for model in models:
        subjects.is_a_checkpoint(model)
    if plot:
        plot_format(plot)
        writable(plot)
    with progress_bar() as on_progress, _client(server) if server else nullcontext(flatness) as doer:
        yield partial(getattr(doer, job), device=device, on_progress=on_progress, **chosen)


def _client(server: str) -> "flatness.Client":
    client = flatness.Client(server)
    client.on_submitted = lambda work: print(f"Follow it at {printable(str(work.url))}", file=sys.stderr)
    return client
