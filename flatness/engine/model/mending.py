"""Undo, while a model runs, what its export has fixed: float types, a device, flags for cuDNN, and fused kernels.

This lies below every recording, and every call of the model that needs it, so it holds for each executor alike.
"""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from flatness.engine.graph.recording import Interceptor, aten, tensors_in, written_by
from flatness.engine.model.fused import UNFUSED

OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)


class Mending(Interceptor):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._convolution.default:  # what tracing writes: the same, but with TF32 allowed whatever is set now
            op, args = aten.convolution.default, args[:9]
        if kwargs or not all(map(self._is_plain, args)):  # a model that is called for each pass spends most time here
            written = written_by(op, args, kwargs or {})
            args, kwargs = self._placed(op, written, *_in_float32(op, written, args, kwargs or {}))
        kwargs = kwargs or {}
        if op in UNFUSED:
            return self.run(UNFUSED[op], args, kwargs)
        if op is aten.view.default:
            return self.run(_view, args, kwargs)
        return self.run(op, args, kwargs)

    def _is_plain(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value.dtype == torch.float32 and value.device == self._device
        return (
            all(map(self._is_plain, value)) if isinstance(value, list | tuple) else not isinstance(value, torch.dtype)
        )

    def _placed(self, op: OpOverload, written: list[Tensor], args: Any, kwargs: Any) -> Any:
        """`Module.to` leaves constants and plain attributes behind, and code may name a device.

        New tensors are made on the model's device, and any that meets one from there joins it. Only integers and
        arithmetic among tensors on the CPU stay there, as shapes and lengths must. What is written to never moves,
        as the write would go to a copy.
        """
        if op is aten._pack_padded_sequence.default:
            return (args[0].to(self._device), args[1].cpu(), *args[2:]), kwargs
        tensors, named = tensors_in(args, kwargs), kwargs.get("device")
        if named is not None and not (named.type == "cpu" and (tensors or _makes_integers(op, args, kwargs))):
            kwargs = {**kwargs, "device": self._device}
        if all(tensor.is_cpu for tensor in tensors) or all(tensor.device == self._device for tensor in tensors):
            return args, kwargs
        device = written[0].device if written else self._device
        return map_aggregate((args, kwargs), lambda value: value.to(device) if torch.is_tensor(value) else value)


def _makes_integers(factory: OpOverload, args: Any, kwargs: Any) -> bool:
    if dtype := kwargs.get("dtype"):
        return dtype in (torch.int32, torch.int64)
    return factory.overloadpacket in (aten.arange, aten.full) and not any(isinstance(each, float) for each in args)


def _view(tensor: Tensor, shape: Any) -> Any:
    """A model may count on the layout that a fused kernel gives, and an export drops a `contiguous` that was idle."""
    try:
        return aten.view.default(tensor, shape)
    except (RuntimeError, ValueError):
        return aten.view.default(tensor.clone(memory_format=torch.contiguous_format), shape)


def _in_float32(op: OpOverload, written: list[Tensor], args: Any, kwargs: Any) -> Any:
    """But for what is written to, now or later through a view."""
    is_view = op.is_view and op is not aten.lift_fresh.default

    def converted(value: Any) -> Any:
        if isinstance(value, Tensor):
            stays = value.dtype not in OTHER_FLOATS or is_view or any(value is each for each in written)
            return value if stays else value.float()
        return torch.float32 if isinstance(value, torch.dtype) and value in OTHER_FLOATS else value

    return map_aggregate((args, kwargs), converted)
