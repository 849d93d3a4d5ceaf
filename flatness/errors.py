"""Every failure that a user can meet. docs/errors.md lists the codes."""

import difflib
import os
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from pydantic import BaseModel, Field

# What a job holds at its peak.
COPIES_OF_WEIGHTS = (9, 18)  # for the robust loss alone, and with the default measures
BYTES_PER_PIXEL = 20


class ProblemDetails(BaseModel):
    """An error as RFC 9457 writes it."""

    type: str = "about:blank"
    title: str
    status: int
    code: str = Field(description="Stable, for programs to match on.")
    detail: str = Field(description="The cause and the fix.")


class FlatnessError(Exception):
    """A failure with a stable `code`, and a `detail` that names the cause and the fix.

    `status` is what the HTTP API answers with. Most failures are about the user's input, hence the default.
    """

    retry_after = 0.0  # the seconds for which a busy server asks to be left alone

    def __init__(self, code: str, detail: str, status: int = 422) -> None:
        super().__init__(code, detail, status)
        self.code, self.detail, self.status = code, detail, status

    def __str__(self) -> str:
        return f"{self.code}: {self.detail}"

    def about(self, subject: str) -> "FlatnessError":
        """The same error, saying which of several models it concerns."""
        return FlatnessError(self.code, f"{subject} cannot be measured. {self.detail}", self.status)

    def seen_at(self, url: str | None) -> "FlatnessError":
        """The same error, with a link to the page of the work that it ended."""
        return FlatnessError(self.code, f"{self.detail} See {url}", self.status) if url else self

    @property
    def problem(self) -> ProblemDetails:
        title = self.code.replace("_", " ").capitalize()
        return ProblemDetails(
            type=f"urn:flatness:problem:{self.code}",
            title=title,
            status=self.status,
            code=self.code,
            detail=self.detail,
        )

    @classmethod
    def from_problem(cls, problem: ProblemDetails) -> "FlatnessError":
        return cls(problem.code, problem.detail, problem.status)


@contextmanager
def concerning(subject: str) -> Iterator[None]:
    try:
        yield
    except FlatnessError as error:
        raise error.about(subject) from error


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that points from a mistyped name to the likeliest of the `known` ones."""
    names = sorted(known)
    close = difflib.get_close_matches(name[:100].lower(), names, n=1, cutoff=0.5)
    return f"Did you mean '{close[0]}'?" if close else f"Choose from: {', '.join(names[:30])}."


def printable(text: str) -> str:
    """`text` on one line, with no character that a terminal or an XML parser would act on."""
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def last_line(error: BaseException) -> str:
    """Another library's error in a few words. TorchScript puts a traceback before them."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return (lines[-1] if lines else type(error).__name__)[:300].rstrip(".")


def is_out_of_memory(error: BaseException) -> bool:
    """torch reports it as a RuntimeError, and TorchScript wraps even that."""
    marks = ("out of memory", "allocate memory", "not enough memory", "bad_alloc")
    return isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and any(m in str(error) for m in marks))


def out_of_memory(model_bytes: int = 0, pixels: int = 0) -> FlatnessError:
    """With advice by what the memory went to. `pixels` are those of all the examples, in each channel."""
    alone, with_flatness = (copies * model_bytes / 2**30 for copies in COPIES_OF_WEIGHTS)
    for_examples = BYTES_PER_PIXEL * pixels / 2**30
    if max(with_flatness, for_examples) < 0.25:
        advice = "Use a machine with more memory, or a smaller model or images."
    elif for_examples > with_flatness:
        advice = f"Its examples need about {for_examples:.1f} GiB. Ask for fewer examples, or use a larger machine."
    else:
        advice = (
            f"It went to the model, of {model_bytes / 2**20:,.0f} MiB, which needs about {alone + 1:.1f} GiB for "
            f"`robust_loss` alone and {with_flatness + 1:.1f} GiB with flatness, or twice that if it is saved in 16 "
            "bits. Use a machine with that much, within a worker's FLATNESS_JOB_MEMORY_BYTES."
        )
    return FlatnessError("out_of_memory", f"The job needs more memory than it may use. {advice}")


def forbidden_operation(finding: str) -> FlatnessError:
    return FlatnessError(
        "forbidden_operation",
        f"The model tries to use a file, a connection or a program ({finding}). Export a model that only computes.",
    )


def cancelled(identifier: str) -> FlatnessError:
    return FlatnessError("cancelled", f"Somebody cancelled {identifier}. Submit the work again.", 409)


def disk_full() -> FlatnessError:
    return FlatnessError(
        "disk_full",
        "The server's disk is full. Nothing stored is harmed. Free some space with `flatness cleanup`.",
        507,
    )


@contextmanager
def exiting_on_errors() -> Iterator[None]:
    """For a command: one line on standard error and exit status 2, whatever went wrong. 1 would mean a regression."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if os.environ.get("FLATNESS_LOG_LEVEL") == "debug":
            traceback.print_exc()
        print(f"error: {printable(str(named(error)))}", file=sys.stderr)
        sys.exit(2)


def named(error: Exception) -> FlatnessError:
    """`error`, or a code and a sentence for one that has none."""
    if isinstance(error, FlatnessError):
        return error
    if is_out_of_memory(error):
        return out_of_memory()
    if isinstance(error, OSError):
        return FlatnessError("unusable_path", f"{last_line(error)}. Check the path, its permissions and free space.")
    return FlatnessError(
        "internal_error",
        f"{type(error).__name__}: {last_line(error)}. Please report it; FLATNESS_LOG_LEVEL=debug shows where it arose.",
        500,
    )
