"""A private float32 copy of a model, in evaluation mode, on the device that will measure it."""

import copy
import hashlib
import io
import logging
import os
import re
import warnings
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.fx.node import map_aggregate
from torch.utils import _pytree as pytree

from flatness.engine.model import torchscript
from flatness.errors import FlatnessError, forbidden_operation, is_out_of_memory, last_line
from flatness.inputs.archives import file_sha256, open_zip
from flatness.inputs.checkpoints import checkpoint_format

Model = str | os.PathLike[str] | nn.Module

ACCELERATOR = re.compile(rb'\{"type": "(?!cpu"|meta")\w+", "index": \w+\}')  # in an export's JSON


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
        if isinstance(model, nn.Module):
            module = _copied(model, device)
            _refuse_quantised(module)
            sha256 = _hash_of_tensors(module)
        elif isinstance(model, str | os.PathLike):
            module = _read(Path(model), device)
            _refuse_quantised(module)
            sha256 = file_sha256(Path(model))
        else:
            raise FlatnessError(
                "not_a_checkpoint", f"A {type(model).__name__} is not a model. Give a file's path or an nn.Module."
            )
    for part in module.modules():
        # Not `eval()`: exported modules refuse it, frozen ones lack the flag, and a user's class may override it.
        if hasattr(part, "training"):
            part.training = False
        if isinstance(part, GraphModule):
            _retarget(part, device)
    _refuse_non_finite(module)
    tied = _tied_names(module)
    converts = any(each.is_floating_point() and each.dtype != torch.float32 for each in module.parameters())
    _move(module, device)
    by_name: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    parameters = {names[0]: [*{id(by_name[name]): by_name[name] for name in names}.values()] for names in tied}
    return Loaded(module, sha256, parameters, ["The weights were converted to float32."] * converts)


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


def _retarget(exported: GraphModule, device: torch.device) -> None:
    """An export writes the device of that day into its graph."""
    for node in exported.graph.nodes:
        arguments = (node.args, node.kwargs)
        node.args, node.kwargs = map_aggregate(arguments, lambda a: device if isinstance(a, torch.device) else a)
    exported.recompile()


def _read(path: Path, device: torch.device) -> nn.Module:
    kind = checkpoint_format(path)
    try:
        with open_zip(path) as archive:
            if damaged := archive.testzip():  # torch would load the damaged weights without a word
                raise ValueError(f"{damaged} fails its checksum")
            # Confinement stops the write, but TorchScript does not notice that it failed.
            if any(b" torch.save(" in archive.read(name) for name in archive.namelist() if name.endswith(".py")):
                raise forbidden_operation("it calls `torch.save`")
            descriptions = [archive.read(name) for name in archive.namelist() if name.endswith(".json")]
            for description in descriptions:
                _stand_in_for_output_classes(description.decode())
            moved = (
                _on_the_cpu(archive) if kind != "torchscript" and any(map(ACCELERATOR.search, descriptions)) else None
            )
        with moved or path.open("rb") as file:
            if kind == "torchscript":
                return torchscript.load(file, device)
            logging.getLogger("torch.export").setLevel(logging.ERROR)  # it logs a traceback before it raises
            return torch.export.load(file).module()
    except Exception as error:  # loading runs the checkpoint's own code, which may raise anything
        if is_out_of_memory(error) or isinstance(error, FlatnessError):
            raise
        raise FlatnessError(
            "unloadable_checkpoint",
            f"PyTorch {torch.__version__} cannot load the checkpoint ({last_line(error)}). Export it again, with no "
            "custom operators, from this version of PyTorch or an earlier one.",
        ) from error


def _on_the_cpu(export: zipfile.ZipFile) -> io.BytesIO:
    """As if it had been exported there. `torch.export.load` has no `map_location`."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as moved:
        for name in export.namelist():
            content = export.read(name)
            if name.endswith(".json"):
                content = ACCELERATOR.sub(b'{"type": "cpu", "index": null}', content)
            elif name.endswith(".pt") and content:  # the example inputs, and the weights of an older export
                torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=False), saved := io.BytesIO())
                content = saved.getvalue()
            moved.writestr(name, content)
    file.seek(0)
    return file


def _stand_in_for_output_classes(program: str) -> None:
    """An exported model may return a class of its own library, as those of transformers do. A dict will serve."""
    for name in {*re.findall(r'\\"type\\": \\"([\w.]+)', program)} - pytree.SERIALIZED_TYPE_TO_PYTHON_TYPE.keys():
        pytree.register_pytree_node(
            type(name, (dict,), {}),
            lambda output: (list(output.values()), list(output)),
            lambda values, keys: dict(zip(keys, values, strict=True)),
            serialized_type_name=name,
        )


def _copied(model: nn.Module, device: torch.device) -> nn.Module:
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(model, "_orig_mod"):
        model = model.get_submodule("_orig_mod" if hasattr(model, "_orig_mod") else "module")
    # A module in training may hold results of its last pass, and `deepcopy` refuses tensors with a history.
    held = [value for part in model.modules() for value in vars(part).values() if isinstance(value, Tensor)]
    with torch.no_grad():
        try:
            detached = {id(tensor): tensor.detach().clone() for tensor in held if not tensor.is_leaf}
            return copy.deepcopy(model, detached | torchscript.copies(model, device))
        except (TypeError, RuntimeError) as error:
            raise FlatnessError(
                "unloadable_checkpoint",
                f"The module cannot be copied ({last_line(error)}), and the original must stay as it is. "
                "Pass `torch.jit.trace(model, images)` instead.",
            ) from error


def _hash_of_tensors(module: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        digest.update(name.encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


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
    faults = [(name, ~tensor.isfinite()) for name, tensor in module.named_parameters()]
    for name, fault in (*faults, *((name, tensor.isnan()) for name, tensor in module.named_buffers())):
        if fault.any():
            raise FlatnessError(
                "non_finite_weights",
                f"The layer '{name}' holds NaN or infinity: training diverged, or a cast to float16 overflowed. "
                "Use an earlier checkpoint, or export in float32.",
            )
