"""Undo, while a model runs, what its export has fixed: float types, a device, flags for cuDNN, and a final softmax.

This lies below every recording and every call of the model, so it holds for each executor alike.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from flatness.engine.graph.recording import Interceptor, aten, tensors_in, written_by

OTHER_FLOATS = (torch.float16, torch.bfloat16, torch.float64)
SQUASHES = {aten._softmax: False, aten.sigmoid: False, aten._log_softmax: True}  # is it a log?
SAME_VALUES = (aten.view, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten.clone, aten.detach, aten._to_copy)
# What people do to probabilities: turn them into percentages, or keep them from zero before a logarithm.
STILL_PROBABILITIES = (aten.mul, aten.div, aten.add, aten.clamp, aten.clamp_min)


class Squashed(NamedTuple):
    tensor: Tensor  # held, so that its id is not used again
    logits: Tensor
    is_log: bool


class Mending(Interceptor):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._squashed: dict[int, Squashed] = {}

    def logits_behind(self, scores: Tensor) -> Tensor:
        """What went into the final softmax or sigmoid, if there was one. Its logarithm would underflow."""
        known = self._squashed.get(id(scores))
        return known.logits.reshape(scores.shape) if known else scores

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten._convolution.default:  # what tracing writes: the same, but with TF32 allowed whatever is set now
            op, args = aten.convolution.default, args[:9]
        written = written_by(op, args, kwargs or {})
        args, kwargs = self._placed(op, written, *_in_float32(op, written, args, kwargs or {}))
        if op is aten.mkldnn_rnn_layer.default:
            return _lstm_layer(*args)
        kind, source = op.overloadpacket, args[0] if args else None
        known = self._squashed.pop(id(source), None) if op._schema.is_mutable else self._squashed.get(id(source))
        result = self.run(op, args, kwargs)
        if kind in SQUASHES:
            across_batch = len(args) > 1 and result.ndim > 1 and args[1] % result.ndim == 0
            if not across_batch:
                self._squashed[id(result)] = Squashed(result, known.logits if known else args[0], SQUASHES[kind])
        elif known and _keeps_meaning(kind, args, known.is_log):
            is_log = kind is aten.log or (known.is_log and kind is not aten.exp)
            self._squashed[id(result)] = Squashed(result, known.logits, is_log)
        return result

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


def _lstm_layer(sequence: Tensor, *args: Any) -> tuple[Tensor, ...]:
    """In plain operators. oneDNN's own has a gradient only inside the call that autograd saw."""
    for_input, for_state, input_bias, state_bias, state, cell, is_reversed, *_, has_biases, _, _, _ = args
    inputs, states = sequence @ for_input.T + (input_bias + state_bias if has_biases else 0), []
    for step in inputs.unbind()[:: -1 if is_reversed else 1]:
        admit, forget, candidate, emit = torch.addmm(step, state, for_state.T).chunk(4, 1)
        cell = forget.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
        states.append(state := emit.sigmoid() * cell.tanh())
    return torch.stack(states[:: -1 if is_reversed else 1]), state, cell, sequence.new_empty(0, dtype=torch.uint8)


def _keeps_meaning(kind: Any, args: Any, is_log: bool) -> bool:
    if kind in SAME_VALUES or kind is (aten.exp if is_log else aten.log):
        return True
    numbers = [value for value in args[1:] if value is not None]
    by_numbers = all(
        not isinstance(value, Tensor) or (value.ndim == 0 and not value.requires_grad) for value in numbers
    )
    return not is_log and kind in STILL_PROBABILITIES and by_numbers


def _in_float32(op: OpOverload, written: list[Tensor], args: Any, kwargs: Any) -> Any:
    """But for what is written to, now or later through a view."""
    is_view = op.is_view and op is not aten.lift_fresh.default

    def converted(value: Any) -> Any:
        if isinstance(value, Tensor):
            stays = value.dtype not in OTHER_FLOATS or is_view or any(value is each for each in written)
            return value if stays else value.float()
        return torch.float32 if isinstance(value, torch.dtype) and value in OTHER_FLOATS else value

    return map_aggregate((args, kwargs), converted)
