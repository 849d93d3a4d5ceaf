"""All that the loader knows of TorchScript. Other models never come here, so they need none in torch."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any

import torch
from torch import Tensor, nn


def load(file: IO[bytes]) -> nn.Module:
    module: nn.Module = torch.jit.load(file, map_location="cpu")
    return module


def traced(module: nn.Module, images: Tensor) -> nn.Module:
    """`module` itself, on a torch without TorchScript."""
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        module = torch.jit.trace(module, images)
    return module


def is_script(module: nn.Module) -> bool:
    return any(kind.__name__ == "ScriptModule" for kind in type(module).__mro__)


def code_of(script: Any) -> str:
    return str(script.inlined_graph) if hasattr(script, "forward") else ""


def retarget(script: Any, device: torch.device) -> None:
    """Tracing writes the device of that day into the code. This must come before the first call."""
    for method in script._c._method_names():
        for node in script._c._get_method(method).graph.findAllNodes("prim::Constant"):
            if node.output().type().kind() == "DeviceObjType":
                node.s_("value", str(device))


@contextmanager
def calling() -> Iterator[None]:
    """Run scripts operator by operator, and let what they raise be an ordinary error."""
    try:
        with torch.jit.optimized_execution(False):
            yield
    except torch.jit.Error as error:
        raise RuntimeError(str(error)) from error
