"""seccomp: system calls that fail from now on. libseccomp knows their numbers on each architecture."""

import ctypes
import errno
import os
import socket
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

ALLOW, FAIL_WITH = 0x7FFF0000, 0x00050000
NOT_EQUAL, EQUAL, MASKED_EQUAL = 1, 4, 7
CLONE_THREAD, SET_PARENT_DEATH_SIGNAL, LOW_HALF = 0x10000, 1, 0xFFFFFFFF


class Test(ctypes.Structure):
    """On one argument of a call."""

    _fields_ = (("argument", ctypes.c_uint), ("how", ctypes.c_int), ("a", ctypes.c_uint64), ("b", ctypes.c_uint64))


class Rule(NamedTuple):
    calls: str
    test: Test | None = None
    error: int = errno.EPERM


ISOLATION = (
    Rule("execve execveat"),
    # CUDA opens a Unix socket of its own. Without these calls and `connect` it can reach nobody.
    Rule("socket", Test(0, NOT_EQUAL, socket.AF_UNIX)),
    Rule("accept accept4 sendto sendmsg sendmmsg io_uring_setup"),
    Rule("ptrace process_vm_readv process_vm_writev process_madvise pidfd_open pidfd_getfd pidfd_send_signal"),
    Rule("kill tkill rt_sigqueueinfo rt_tgsigqueueinfo setpriority"),
    Rule("unshare setns mount bpf perf_event_open userfaultfd keyctl add_key request_key"),
    Rule("shmget shmat msgget msgsnd semget mq_open"),
    # Landlock does not cover these changes to a file.
    Rule("chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat truncate utime utimes utimensat futimesat"),
    Rule("setxattr lsetxattr fsetxattr removexattr lremovexattr fremovexattr"),
)
NO_CONNECTION = Rule("connect")
# CUDA looks for its multi-process service at start. It goes on if there is none, but fails if it is denied.
NOBODY_THERE = Rule("connect", error=errno.ENOENT)


def solitude() -> tuple[Rule, ...]:
    """This process may start threads, but no other process, and may not outlive its parent or touch others' limits."""
    return (
        Rule("fork vfork"),
        Rule("clone", Test(0, MASKED_EQUAL, CLONE_THREAD, 0)),
        Rule("clone3", error=errno.ENOSYS),  # its flags cannot be tested; glibc then falls back to `clone`
        Rule("tgkill", Test(0, NOT_EQUAL, os.getpid())),
        Rule("prlimit64", Test(0, NOT_EQUAL, 0)),
        Rule("prctl", Test(0, MASKED_EQUAL, LOW_HALF, SET_PARENT_DEATH_SIGNAL)),
    )


@cache
def library() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libseccomp.so.2")
    except OSError:
        return None


def forbid(rules: Iterable[Rule]) -> None:
    seccomp = library()
    if seccomp is None:
        raise OSError("libseccomp is not installed")
    seccomp.seccomp_init.restype = ctypes.c_void_p
    context = ctypes.c_void_p(seccomp.seccomp_init(ALLOW))
    for calls, test, error in rules:
        for name in calls.split():
            number = seccomp.seccomp_syscall_resolve_name(name.encode())
            if number >= 0:  # else this architecture has no such call
                tests = (0, None) if test is None else (1, ctypes.byref(test))
                _checked(seccomp.seccomp_rule_add_array(context, FAIL_WITH | error, number, *tests))
    _checked(seccomp.seccomp_load(context))
    seccomp.seccomp_release(context)


def _checked(result: int) -> None:
    if result < 0:
        raise OSError(-result, os.strerror(-result))
