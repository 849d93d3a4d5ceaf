"""A private float32 copy of a model, in evaluation mode, on the device that will measure it."""

import copy
import hashlib
import os
import warnings
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

from flatness.engine.model import exports, torchscript
from flatness.engine.model.reading import read
from flatness.errors import FlatnessError, last_line
from flatness.inputs.archives import file_sha256

Model = str | os.PathLike[str] | nn.Module


class Loaded(NamedTuple):
    module: nn.Module
    sha256: str  # of its file, or of a live module's tensors
    parameters: dict[str, list[Tensor]]  # by layer: several where a file gives tied weights as views of one storage
    adjustments: list[str]

    def owns(self, tensor: Tensor) -> bool:
        """Whether `tensor` may be changed. A live module's code may also use tensors that were not copied with it."""
        held = (value for part in self.module.modules() for value in (*part._buffers.values(), *vars(part).values()))
        return torchscript.is_script(self.module) or any(value is tensor for value in held)


def load(model: Model, device: torch.device) -> Loaded:
    with warnings.catch_warnings(action="ignore"):
        module = _copied(model, device) if isinstance(model, nn.Module) else read(_path_of(model), device)
        _refuse_quantised(module)
        sha256 = sha256_of(module if isinstance(model, nn.Module) else model)
    for part in module.modules():
        # Not `eval()`: exported modules refuse it, frozen ones lack the flag, and a user's class may override it.
        if hasattr(part, "training"):
            part.training = False
        if isinstance(part, GraphModule):
            exports.retarget(part, device)
    _refuse_non_finite(module)
    tied = _tied_names(module)
    converts = any(each.is_floating_point() and each.dtype != torch.float32 for each in module.parameters())
    _move(module, device)
    by_name: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    parameters = {names[0]: [*{id(by_name[name]): by_name[name] for name in names}.values()] for names in tied}
    return Loaded(module, sha256, parameters, ["The weights were converted to float32."] * converts)


def require_callable(model: object) -> None:
    """That a model in training can be called on images, as far as that shows without calling it."""
    if not isinstance(model, nn.Module):
        raise FlatnessError("not_a_checkpoint", f"A {type(model).__name__} is not a model. Give an nn.Module.")
    model = _unwrapped(model)
    forward = getattr(model.forward, "__qualname__", "")
    if forward in ("_forward_unimplemented", "LightningModule.forward"):
        parts = ", ".join(name for name, _ in model.named_children())[:200] or "none"
        raise FlatnessError(
            "model_failed",
            f"{type(model).__name__} has no `forward`. Write one that takes images and gives class scores, or give the "
            f"submodule that has one, which the Lightning callback takes by name as `model`. Its submodules: {parts}.",
        )


def gpu_of(model: nn.Module) -> torch.device | None:
    return next((each.device for each in model.parameters() if each.is_cuda), None)


def sha256_of(model: Model) -> str:
    """Of a file, or of a live module's tensors."""
    if not isinstance(model, nn.Module):
        return file_sha256(_path_of(model))
    _refuse_quantised(model)
    digest = hashlib.sha256()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def size_of(model: Model) -> int:
    """In bytes: of a file, or of a live module's weights."""
    return (
        sum(each.nbytes for each in model.parameters()) if isinstance(model, nn.Module) else Path(model).stat().st_size
    )


def _path_of(model: object) -> Path:
    if not isinstance(model, str | os.PathLike):
        raise FlatnessError(
            "not_a_checkpoint", f"A {type(model).__name__} is not a model. Give a file's path or an nn.Module."
        )
    return Path(model)


def _move(module: nn.Module, device: torch.device) -> None:
    """As `module.to(device, torch.float32)`, but plain attributes come too, and a script can go to any device."""
    for part in module.modules():
        for name, tensor in (*part._parameters.items(), *part._buffers.items(), *vars(part).items()):
            if not isinstance(tensor, Tensor):
                continue
            moved = tensor.detach().to(device, torch.float32 if tensor.is_floating_point() else None)
            if torch._has_compatible_shallow_copy_type(tensor, moved):
                tensor.data = moved  # a recurrent layer holds its weights in a list too
            else:
                setattr(part, name, nn.Parameter(moved) if name in part._parameters else moved)


def _tied_names(module: nn.Module) -> list[list[str]]:
    """The names of each layer's weights. Moving a module may part them."""
    groups: dict[object, list[str]] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if parameter.is_floating_point() and parameter.numel():
            groups.setdefault((parameter.data_ptr(), parameter.shape, parameter.stride()), []).append(name)
    return list(groups.values())


def _unwrapped(model: nn.Module) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    return model


def _uncompiled(module: nn.Module) -> nn.Module:
    """Of a copy. A compiled `forward`, as Lightning sets one, would still call the original."""
    if torchscript.is_script(module):
        return module
    original = getattr(vars(module).get("forward"), "_torchdynamo_orig_callable", None)
    if getattr(original, "__func__", None) is type(module).forward:
        del module.forward
    for name, child in module._modules.items():
        module._modules[name] = None if child is None else _uncompiled(_unwrapped(child))
    return module


class _Detaching(TorchFunctionMode):
    """A module in training may hold results of its passes anywhere, and `deepcopy` refuses tensors with a history."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **kwargs or {})


def _copied(model: nn.Module, device: torch.device) -> nn.Module:
    model = _unwrapped(model)
    with torch.no_grad():
        try:
            scripts = torchscript.copies(model, device)
            with _Detaching():
                return _uncompiled(copy.deepcopy(model, scripts))
        except (TypeError, RuntimeError) as error:
            raise FlatnessError(
                "unloadable_checkpoint",
                f"The module cannot be copied ({last_line(error)}), and the original must stay as it is. "
                "Pass `torch.jit.trace(model, images)` instead.",
            ) from error


def _refuse_quantised(module: nn.Module) -> None:
    if torchscript.is_script(module):
        code = torchscript.code_of(module)
    else:
        code = getattr(module, "code", "") + " ".join(type(part).__module__ for part in module.modules())
    if any(mark in code for mark in ("quantized::", "::quantize_per", "quantized_decomposed", "ao.nn.quantized")):
        raise FlatnessError(
            "quantised_model",
            "The model is quantised: its integer layers give no gradients, and their weights cannot move by a small ν. "
            "Export the float model that it was made from.",
        )


def _refuse_non_finite(module: nn.Module) -> None:
    # A buffer may be an attention mask, which is -inf by design.
    faults = ((name, ~tensor.isfinite()) for name, tensor in module.named_parameters())
    for name, fault in chain(faults, ((name, tensor.isnan()) for name, tensor in module.named_buffers())):
        if fault.any():
            raise FlatnessError(
                "non_finite_weights",
                f"The layer '{name}' holds NaN or infinity: training diverged, or a cast to float16 overflowed. "
                "Use an earlier checkpoint, or export in float32.",
            )
