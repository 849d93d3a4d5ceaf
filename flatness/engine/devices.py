"""Which device measures, and the arithmetic that it is held to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from flatness.errors import FlatnessError, last_line

Device = str | torch.device | None


def chosen_device(asked: Device) -> tuple[torch.device, str | None]:
    """By default the first GPU that works, or else the CPU, with the reason if that passes a GPU over."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if asked is None:
        fault = None
        for gpu in gpus:
            if not (fault := fault_of(gpu)):
                return torch.device(gpu), None
        return torch.device("cpu"), fault and f"The CPU stood in for the GPU, which torch cannot use ({fault})."
    name = {"cuda": "cuda:0"}.get(str(asked), str(asked))
    if name not in ("cpu", *gpus):
        known = ", ".join(["cpu", *gpus])
        raise FlatnessError("unknown_device", f"This machine has no device '{asked}'. Choose from: {known}.")
    if name != "cpu" and (fault := fault_of(name)):
        raise FlatnessError(
            "unknown_device",
            f"PyTorch {torch.__version__} cannot use {name} ({fault}). Install a build that fits the card and its "
            "driver, or use the device cpu.",
        )
    return torch.device(name), None


def fault_of(device: str) -> str | None:
    """Why `device` cannot compute, if so. torch also counts cards that its build or the driver cannot use."""
    try:
        torch.ones(2, device=device).sum().item()
    except (RuntimeError, AssertionError) as error:
        # CUDA's errors end in lines of advice on debugging.
        return last_line(RuntimeError(str(error).strip().partition("\n")[0]))
    return None


@contextmanager
def exact_arithmetic(device: torch.device) -> Iterator[None]:
    """True float32 and repeatable kernels, whatever the caller's training loop has set. It all is put back after."""
    backends: Any = torch.backends
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([device] if device.type == "cuda" else []))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        for kind in {"cpu", device.type}:
            stack.enter_context(torch.autocast(kind, enabled=False))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        products = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
        flags = [(backends.cudnn, "benchmark", False), (backends.cudnn, "deterministic", True)]
        for owner, name, value in (*flags, *((product, "fp32_precision", "ieee") for product in products)):
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
