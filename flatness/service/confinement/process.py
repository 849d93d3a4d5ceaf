"""The steps of confinement. Each applies to the calling thread and its later ones, so call them before any start."""

import ctypes
import os
import resource
import signal
import site
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

import flatness
from flatness.service.confinement import landlock, seccomp

SYSTEM = (
    *("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/usr/local/lib", "/etc/ld.so.cache"),
    *("/proc/cpuinfo", "/proc/meminfo", "/proc/self", "/sys/devices/system", "/sys/fs/cgroup/cpu.max", "/dev/urandom"),
)
GPU_READABLE = (
    *("/sys", "/proc/sys", "/proc/driver", "/proc/devices", "/proc/modules"),
    *("/usr/local/nvidia", "/usr/local/cuda"),  # where containers keep the driver's libraries
)
# Landlock can name only files that exist, and the rest of /dev/shm is other programs' memory.
GPU_FILES = ("dev/nvidia*", "dev/dxg", "dev/shm/cuda.*")
# Settings of the libraries, and no secret: of the FLATNESS_* variables, only FLATNESS_STRICT goes along.
PASSED_ON = ("LD_LIBRARY_PATH", "PYTHONPATH", "OMP_NUM_THREADS", "CUDA_", "NVIDIA_", "ONEDNN_", "OPENBLAS_")


def obstacle() -> str | None:
    """Why this machine cannot confine a process, if it cannot."""
    if not landlock.version():
        return "the kernel has no Landlock (Linux 5.13 or later has)"
    return None if seccomp.library() else "libseccomp is not installed"


def bare_environment(scratch: Path) -> dict[str, str]:
    kept = {name: text for name, text in os.environ.items() if name.startswith(PASSED_ON) or name == "FLATNESS_STRICT"}
    return kept | {
        **dict.fromkeys(("HOME", "TMPDIR"), str(scratch)),
        "USER": "flatness",
        "OPENBLAS_NUM_THREADS": "1",
        "TORCH_DISABLE_NATIVE_JIT": "1",  # else some CUDA products go to Triton, which starts a compiler
    }


def die_with_parent(parent: int, how: signal.Signals = signal.SIGKILL) -> None:
    if sys.platform == "linux":
        landlock.libc.prctl(seccomp.SET_PARENT_DEATH_SIGNAL, ctypes.c_ulong(how))
    if os.getppid() != parent:
        os._exit(1)


def gpu_files(root: Path = Path("/")) -> list[Path]:
    """What CUDA opens for writing. Look before the first `isolate`, after which /dev cannot be listed."""
    return [path for pattern in GPU_FILES for path in root.glob(pattern) if not path.is_symlink()]


def isolate(readable: Iterable[Path], writable: Iterable[Path], *, gpu: bool = False) -> None:
    """No connection, no other program, and no files but these, Python's and the system's libraries."""
    if gpu:  # CUDA also names its threads
        readable, writable = [*readable, *map(Path, GPU_READABLE)], [*writable, Path("/proc/self/task")]
    libraries = (*site.getsitepackages(), site.getusersitepackages(), *os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    python = [Path(prefix, name) for prefix in (sys.prefix, sys.base_prefix) for name in ("lib", "lib64")]
    code = [*python, *map(Path, (*SYSTEM, *filter(None, libraries), *flatness.__path__))]
    landlock.restrict_files([*code, *readable], [Path("/dev/null"), *writable])
    # Even root then has no capabilities, and so cannot raise its own limits.
    landlock.checked(landlock.libc.capset(ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0)), bytes(24)))
    seccomp.forbid([*seccomp.ISOLATION, seccomp.NOBODY_THERE if gpu else seccomp.NO_CONNECTION])


def keep_alone() -> None:
    seccomp.forbid(seccomp.solitude())


def limit(memory_bytes: int | None = None, file_bytes: int | None = None) -> None:
    """A later call can only lower what an earlier one has set."""
    limits = {resource.RLIMIT_CORE: 0} | ({resource.RLIMIT_FSIZE: file_bytes} if file_bytes else {})
    if memory_bytes and sys.platform == "linux":
        limits[resource.RLIMIT_DATA] = memory_bytes
    for kind, wanted in limits.items():
        hard = resource.getrlimit(kind)[1]
        value = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        resource.setrlimit(kind, (value, value))
