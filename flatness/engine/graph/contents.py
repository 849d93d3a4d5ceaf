"""What a storage holds after writes through its views, such as `out[:, 0] = x`, as operators without mutation."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.fx import Node

aten = torch.ops.aten


class Place(NamedTuple):
    """The part of its storage that a tensor shows."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class Contents:
    """`writes` start with the tensor that the storage was made for, or with all that it held as a constant."""

    writes: list[tuple[Place, Node]]
    _merged: int = field(default=0, init=False)  # how many of them `_flat` holds
    _flat: Node = field(init=False)

    def has_changed(self, tensor: Tensor, since: int) -> bool:
        """Gates of a recurrent cell are written one by one into parts that do not overlap."""
        self._require_one_type(tensor)
        written = torch.zeros(storage_size(tensor), dtype=torch.bool)
        for place, _ in self.writes[since:]:
            written.as_strided(*place).fill_(True)
        return bool(written.as_strided(*Place.of(tensor)).any())

    def read(self, tensor: Tensor) -> Node:
        """A node for what `tensor` shows now. It goes by positions, since a later change of layout moves strides."""
        self._require_one_type(tensor)
        size, graph = storage_size(tensor), self.writes[0][1].graph

        def call(operator: Any, shape: Any, *args: Any) -> Node:
            node = graph.call_function(operator, args)
            node.meta["like"] = torch.empty(shape, dtype=tensor.dtype, device="meta")
            return node

        def positions(place: Place) -> Node:
            return constant(graph, torch.arange(size, device=tensor.device).as_strided(*place).flatten())

        if not self._merged:
            self._flat = constant(graph, tensor.new_zeros(size))
        for place, node in self.writes[self._merged :]:
            values = call(aten.reshape.default, torch.Size(place.shape).numel(), node, [-1])
            self._flat = call(aten.index_copy.default, size, self._flat, 0, positions(place), values)
        self._merged = len(self.writes)
        values = call(aten.index_select.default, tensor.numel(), self._flat, 0, positions(Place.of(tensor)))
        return call(aten.reshape.default, tensor.shape, values, list(tensor.shape))

    def _require_one_type(self, tensor: Tensor) -> None:
        if any(node.meta["like"].dtype != tensor.dtype for _, node in self.writes):
            raise NotImplementedError("The model writes to a tensor through a view of another type")


def constant(graph: torch.fx.Graph, tensor: Tensor) -> Node:
    node = graph.get_attr(f"constant_{len(graph.nodes)}")
    node.meta.update(constant=tensor, like=like(tensor))
    return node


def like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def storage_size(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()
