"""Record the ATen operators that a function runs.

`make_fx` does the same at a hundred times the cost per operator, which is more than a small job's whole search.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tag, Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

# A view needs particular strides, which a later change of layout would break.
ANY_LAYOUT = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
COPIES = (aten.detach.default, aten.detach_.default, aten.alias.default, aten.lift_fresh.default)


class Interceptor(TorchDispatchMode):
    """Sees every operator below autograd, in TorchScript as in Python."""

    _failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard against it takes a second to import

    def run(self, op: OpOverload, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except Exception as error:
            self._failure = error
            raise

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        # TorchScript passes on an error that came through Python without its message.
        if self._failure is not None and str(error).rstrip().endswith("RuntimeError:"):
            raise self._failure from None


@dataclass(frozen=True)
class Recording:
    """A graph without mutation. Each node's `meta["like"]` is an empty twin of its value, with shape and strides.

    Whatever depends on no input is a `get_attr` node, with its tensor in `meta["constant"]`.
    """

    graph: Graph
    faithful: bool  # False if other inputs might run other operators, or if a write through a view was missed


def record(function: Callable[..., Any], *inputs: Tensor) -> Recording:
    """Run `function` once. A `detach` or `no_grad` inside it leaves no mark, so the graph is differentiable."""
    recorder = _Recorder(inputs)
    with recorder:
        outputs = function(*inputs)
    recorder.graph.output(recorder.nodes_of(outputs))
    remove_unused(recorder.graph)
    return Recording(recorder.graph, recorder.faithful)


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if not node.users and node.op not in ("placeholder", "output"):
            graph.erase_node(node)


def descendants(*sources: Node) -> set[Node]:
    """The nodes that depend on any of `sources`, and those themselves."""
    found = set(sources)
    for node in sources[0].graph.nodes if sources else ():
        if not found.isdisjoint(node.all_input_nodes):
            found.add(node)
    return found


class _Recorder(Interceptor):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.faithful = Graph(), True
        # By `id`. Holding the tensor keeps its id, and its storage's address, from being used again.
        self._bound: dict[int, tuple[Tensor, Node, int]] = {}
        self._writes: dict[int, int] = {}  # by storage
        self._constants: dict[int, tuple[Tensor, Node]] = {}
        for number, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{number}"))

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is aten._convolution.default:  # what tracing writes: the same, with the flags of that day for cuDNN
            op, args = aten.convolution.default, args[:9]
        tensors: list[Tensor] = []
        map_aggregate((args, kwargs), lambda value: tensors.append(value) if isinstance(value, Tensor) else None)
        varies = any(id(tensor) in self._bound or _storage(tensor) in self._writes for tensor in tensors)
        in_place = op._schema.is_mutable and op not in COPIES
        arguments = self.nodes_of((args, kwargs)) if varies else None
        if in_place:
            self._keep_constants(tensors[0])
        result = self.run(op, args, kwargs)
        if arguments is None:
            return result
        if Tag.data_dependent_output in op.tags or _shape_depends_on_values(op, tensors):
            self.faithful = False
        if in_place and Tag.inplace_view not in op.tags:
            self._writes[_storage(tensors[0])] = self._writes.get(_storage(tensors[0]), 0) + 1
        target = self._out_of_place(op) if in_place else ANY_LAYOUT.get(op, op)
        self._bind(result, arguments[0][0] if op in COPIES else self.graph.call_function(target, *arguments))
        return result

    def nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, lambda value: self._node(value) if isinstance(value, Tensor) else value)

    def _node(self, tensor: Tensor) -> Node:
        _, node, writes_seen = self._bound.get(id(tensor), (None, None, 0))
        if writes_seen != self._writes.get(_storage(tensor), 0):
            self.faithful = False
        if node is None and id(tensor) not in self._constants:
            constant = self.graph.get_attr(f"constant_{len(self.graph.nodes)}")
            constant.meta.update(constant=tensor, like=_like(tensor))
            self._constants[id(tensor)] = tensor, constant
        return node or self._constants[id(tensor)][1]

    def _bind(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            node.meta["like"] = _like(value)
            self._bound[id(value)] = value, node, self._writes.get(_storage(value), 0)
        elif isinstance(value, tuple | list):
            for position, item in enumerate(value):
                self._bind(item, self.graph.call_function(operator.getitem, (node, position)))

    def _keep_constants(self, overwritten: Tensor) -> None:
        for key, (tensor, node) in list(self._constants.items()):
            if _storage(tensor) == _storage(overwritten):
                node.meta["constant"] = tensor.clone()
                del self._constants[key]

    def _out_of_place(self, op: OpOverload) -> OpOverload:
        name = op._schema.name.removeprefix("aten::")
        twin = getattr(getattr(aten, name.removesuffix("_"), None), op._overloadname, op)
        self.faithful &= twin is not op
        return twin


def _storage(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def _like(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _shape_depends_on_values(op: OpOverload, tensors: list[Tensor]) -> bool:
    if op is aten.index.Tensor:
        return any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
    return Tag.dynamic_output_shape in op.tags
