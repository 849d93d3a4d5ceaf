"""Decode an uploaded dataset in a confined process of its own: image libraries have had their share of holes."""

import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE

from pydantic import TypeAdapter, ValidationError

from flatness import limits
from flatness.errors import FlatnessError, ProblemDetails, disk_full
from flatness.machine import collect_rarely
from flatness.schema.datasets import Contents, Decoding
from flatness.service.confinement import process

SECONDS = 1800
MEMORY_BYTES = min(3 * limits.UNPACKED_BYTES, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
DECODED = "decoded"


def decode(file: Path, decoding: Decoding, folder: Path, unwanted: threading.Event) -> tuple[Path, Contents]:
    """Write `file` as a stored split into `folder`, which is all that the process can write to."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(file), decoding.model_dump_json()]
    try:
        with subprocess.Popen(
            command, stdout=PIPE, stderr=DEVNULL, cwd=folder, env=process.bare_environment(folder)
        ) as child:
            printed = _printed_by(child, unwanted)
        answer: Contents | ProblemDetails = TypeAdapter(Contents | ProblemDetails).validate_json(printed)
    except ValidationError as error:
        raise FlatnessError(
            "damaged_dataset",
            f"Decoding the file crashed, or ran past {SECONDS} s or {MEMORY_BYTES // limits.GIB} GiB of memory. "
            "Save it again, or use a part of the data.",
        ) from error
    if isinstance(answer, ProblemDetails):
        raise FlatnessError.from_problem(answer)
    return folder / DECODED, answer


def _printed_by(child: "subprocess.Popen[bytes]", unwanted: threading.Event) -> bytes:
    deadline = time.monotonic() + SECONDS
    while not unwanted.is_set() and time.monotonic() < deadline:
        with suppress(subprocess.TimeoutExpired):
            return child.communicate(timeout=0.2)[0]
    child.kill()
    return b""


def _main(parent: str, file: str, decoding: str) -> None:
    process.die_with_parent(int(parent))
    os.nice(5)
    collect_rarely()
    process.limit(MEMORY_BYTES, 2 * limits.UNPACKED_BYTES)
    if not process.obstacle():
        process.isolate([Path(file)], [Path.cwd()])
        process.keep_alone()
    from safetensors import SafetensorError

    from flatness.inputs.datasets import stored
    from flatness.inputs.datasets.reading import read_split

    answer: Contents | ProblemDetails
    try:
        answer = stored.save(read_split(Path(file), Decoding.model_validate_json(decoding)), Path(DECODED)).contents
    except FlatnessError as error:
        answer = error.problem
    except (SafetensorError, OSError):
        answer = disk_full().problem
    print(answer.model_dump_json())


if __name__ == "__main__":
    _main(*sys.argv[1:])
