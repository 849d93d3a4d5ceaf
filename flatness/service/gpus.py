"""Which GPUs torch can use. It is asked in a process of its own, as CUDA does not survive a fork."""

import json
import logging
import subprocess
import sys
from pathlib import Path

from flatness.errors import FlatnessError, last_line

DRIVERS = ("/dev/nvidiactl", "/proc/driver/nvidia", "/dev/dxg")  # the last is WSL2's
QUESTION = """
import json, sys, torch
from flatness.engine.devices import fault_of
gpus = sys.argv[1:] or [f"cuda:{index}" for index in range(torch.cuda.device_count() or 1)]
print(json.dumps({gpu: fault_of(gpu) for gpu in gpus}))
"""

log = logging.getLogger(__name__)


def usable_gpus() -> list[str]:
    """It logs why any other is passed over. Asking takes seconds, so only a machine with NVIDIA's driver is asked."""
    faults = _faults() if any(Path(driver).exists() for driver in DRIVERS) else {}
    for gpu, fault in faults.items():
        if fault:
            log.warning("PyTorch cannot use %s (%s), so jobs run without it.", gpu, fault)
    return [gpu for gpu, fault in faults.items() if not fault]


def working_device(asked: str | None) -> str:
    """By default the first usable GPU, or else the CPU.

    A GPU has been used once when this returns. That makes /dev/nvidia-uvm, through a setuid program that a confined
    process could not start.
    """
    if asked is None:
        return next(iter(usable_gpus()), "cpu")
    if asked != "cpu" and (fault := _faults(asked)[asked]):
        raise FlatnessError(
            "unknown_device",
            f"PyTorch cannot use {asked} ({fault}). Install a build that fits the card and its driver, or use the "
            "device cpu.",
        )
    return asked


def _faults(*gpus: str) -> dict[str, str | None]:
    done = subprocess.run([sys.executable, "-P", "-c", QUESTION, *gpus], capture_output=True, text=True)
    if done.returncode:
        words = last_line(RuntimeError(done.stderr.strip() or f"it ended with status {done.returncode}"))
        return dict.fromkeys(gpus or ["cuda:0"], words)
    return dict(json.loads(done.stdout.splitlines()[-1]))
