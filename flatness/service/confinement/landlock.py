"""Landlock: the files that this process, and any that it forks, may use from now on."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # the same on every architecture
EXECUTE, WRITE_FILE, READ_FILE, READ_DIR, TRUNCATE, IOCTL_DEV = (1 << bit for bit in (0, 1, 2, 3, 14, 15))
MAKE_SPECIAL_FILES = sum(1 << bit for bit in (6, 9, 10, 11, 12))
FOR_FILES = WRITE_FILE | READ_FILE | TRUNCATE | IOCTL_DEV
KINDS_OF_ACCESS = {1: 13, 2: 14, 3: 15, 4: 15}  # by version; later ones have 16
SET_NO_NEW_PRIVS = 38

libc = ctypes.CDLL(None, use_errno=True)


def version() -> int:
    """0 where the kernel has no Landlock."""
    return max(int(libc.syscall(CREATE_RULESET, None, 0, 1)), 0) if sys.platform == "linux" else 0


def restrict_files(readable: Iterable[Path], writable: Iterable[Path]) -> None:
    """Paths that do not exist are passed over."""
    handled = (1 << KINDS_OF_ACCESS.get(version(), 16)) - 1
    ruleset = checked(libc.syscall(CREATE_RULESET, struct.pack("Q", handled), 8, 0))
    for paths, access in ((readable, READ_FILE | READ_DIR), (writable, handled & ~(EXECUTE | MAKE_SPECIAL_FILES))):
        for path in filter(Path.exists, paths):
            descriptor = os.open(path, os.O_PATH)
            rule = struct.pack("=Qi", access if path.is_dir() else access & FOR_FILES, descriptor)
            checked(libc.syscall(ADD_RULE, ruleset, 1, rule, 0))
            os.close(descriptor)
    checked(libc.prctl(SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))))
    checked(libc.syscall(RESTRICT_SELF, ruleset, 0))
    os.close(ruleset)


def checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
