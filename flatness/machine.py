"""What this machine offers, and how to make the most of it. This module does not import torch."""

import atexit
import contextlib
import ctypes
import gc
import math
import os
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def usable_cores() -> int:
    """The cores that this process may really use. In a container, that is fewer than the machine has."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # no control group, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def collect_rarely() -> None:
    """For our own programs, before their imports. Walking what those make takes a third of a start, and of an exit."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)


def keep_freed_memory() -> None:
    """Stop glibc from returning each freed tensor to the kernel, which must then zero its pages for the next pass."""
    if platform.libc_ver()[0] == "glibc":
        # Before glibc 2.35, a threshold over 32 MiB is ignored.
        for option, size in (
            (M_MMAP_THRESHOLD, 2**25),
            (M_MMAP_THRESHOLD, 2**26),
            (M_TRIM_THRESHOLD, 2**30),
            (M_TOP_PAD, 2**26),
        ):
            ctypes.CDLL(None).mallopt(option, size)
