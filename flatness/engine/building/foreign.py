"""Running other people's code: a user's architecture, and the libraries that are optional extras."""

import importlib
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import find_spec
from typing import Any

import torch

from flatness.engine.model.randomness import borrowed_generators, reseed
from flatness.errors import FlatnessError, is_out_of_memory, last_line


@contextmanager
def contained() -> Iterator[None]:
    """Seeded, so that what a model draws for itself is the same each time, and without touching the caller's seeds.

    Standard output belongs to `--json`.
    """
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with (
        torch.random.fork_rng(gpus),
        borrowed_generators(),
        warnings.catch_warnings(action="ignore"),
        redirect_stdout(sys.stderr),
    ):
        reseed(0, torch.device("cpu"))
        yield


def optional(library: str, extra: str) -> Any:
    """Import a library of one of flatness's extras."""
    try:
        return importlib.import_module(library)
    except Exception as error:  # a torchvision that was built for another torch raises a RuntimeError
        if find_spec(library) is None:
            state, fix = "is not installed", f'Run `pip install "flatness[{extra}]"`.'
        elif "torchvision" in str(error):
            state, fix = f"cannot be imported ({cause(error)})", "Install torch and torchvision from one index."
        else:
            state, fix = f"cannot be imported ({cause(error)})", f"Run `pip install --upgrade {library}`."
        raise FlatnessError("missing_extra", f"This model needs {library}, which {state}. {fix}") from error


def cause(error: BaseException) -> str:
    """What went wrong in foreign code, for a refusal. Errors that have a code of their own are raised again."""
    if isinstance(error, FlatnessError) or is_out_of_memory(error):
        raise error
    # Python's libraries lead with the cause and go on with advice. TorchScript leads with a traceback.
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    words = last_line(error) if not lines or "TorchScript interpreter" in lines[0] else lines[0][:300].rstrip(".:")
    return f"{type(error).__name__}: {words}"
