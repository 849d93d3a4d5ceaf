"""Undo, while a model runs, two habits of export that would falsify its loss: other float types, and a softmax."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.fx.node import map_aggregate

from flatness.engine.graph.recording import Interceptor, aten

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
    def __init__(self) -> None:
        super().__init__()
        self._squashed: dict[int, Squashed] = {}

    def logits_behind(self, scores: Tensor) -> Tensor:
        """What went into the final softmax or sigmoid, if there was one. Its logarithm would underflow."""
        known = self._squashed.get(id(scores))
        return known.logits.reshape(scores.shape) if known else scores

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate((args, kwargs or {}), _in_float32)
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


def _keeps_meaning(kind: Any, args: Any, is_log: bool) -> bool:
    if kind in SAME_VALUES or kind is (aten.exp if is_log else aten.log):
        return True
    numbers = [value for value in args[1:] if value is not None]
    by_numbers = all(
        not isinstance(value, Tensor) or (value.ndim == 0 and not value.requires_grad) for value in numbers
    )
    return not is_log and kind in STILL_PROBABILITIES and by_numbers


def _in_float32(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.float() if value.dtype in OTHER_FLOATS else value
    return torch.float32 if isinstance(value, torch.dtype) and value in OTHER_FLOATS else value
