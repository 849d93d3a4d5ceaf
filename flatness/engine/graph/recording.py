"""Record the ATen operators that a function runs.

`make_fx` does the same at a hundred times the cost per operator, which is more than a small job's whole search.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor
from torch._ops import OpOverload
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg
from torch.utils._python_dispatch import TorchDispatchMode

from flatness.engine.graph.contents import Contents, Place, constant, like, storage_size

aten = torch.ops.aten

PRODUCTS = (aten.convolution.default, aten.mm.default, aten.addmm.default, aten.bmm.default)

# A view needs particular strides, which a later change of layout would break.
ANY_LAYOUT = {aten.view.default: aten.reshape.default, aten._unsafe_view.default: aten.reshape.default}
COPIES = (aten.detach.default, aten.detach_.default, aten.alias.default, aten.lift_fresh.default)

COMPARISONS = ("eq_", "ne_", "ge_", "gt_", "le_", "lt_", "greater", "less", "not_equal", "logical_")


class Interceptor(TorchDispatchMode):
    """Sees every operator below autograd, in TorchScript as in Python."""

    _failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing here is compiled, and the guard against it takes a second to import

    def run(self, op: Callable[..., Any], args: Any, kwargs: Any) -> Any:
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
    """A graph without mutation. Each node's `meta["like"]` is an empty twin of its value, with shape and strides,
    and `meta["with_gradient"]` says which of its arguments had a gradient in the function itself.

    Whatever depends on no input is a `get_attr` node, with its tensor in `meta["constant"]`.
    """

    graph: Graph
    obstacle: str | None  # why it may hold only for the very inputs that it was recorded with
    fault: Exception | None  # why it is only an outline, which does not hold even for those
    values: dict[Node, Any] = field(default_factory=dict)  # if asked for: the very tensors that the function made

    def reusable(self) -> Graph:
        if self.obstacle:
            raise NotImplementedError(self.obstacle)
        return self.graph

    def value_of(self, node: Node) -> Any:
        """One that the function overwrote is computed again."""
        if node.op == "get_attr":
            return node.meta["constant"]
        if node not in self.values:
            target: Any = node.target
            args, kwargs = map_arg((node.args, node.kwargs), self.value_of)
            self.values[node] = target(*args, **kwargs)
        return self.values[node]


def record(function: Callable[..., Any], *inputs: Tensor, keeps_values: bool = False) -> Recording:
    """Run `function` once. A `detach` or `no_grad` inside it leaves no mark, so the graph is differentiable."""
    recorder = _Recorder(inputs)
    with recorder:
        outputs = function(*inputs)
    recorder.graph.output(recorder.nodes_of(outputs))
    remove_unused(recorder.graph)
    return Recording(recorder.graph, recorder.obstacle, recorder.fault, recorder.values() if keeps_values else {})


def kind_of(node: Node) -> Any:
    """Its operator, whatever the overload."""
    return getattr(node.target, "overloadpacket", node.target)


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
        self.graph = Graph()
        self.obstacle: str | None = None
        self.fault: Exception | None = None
        # By `_identity`. Holding the tensor keeps its id from being used again.
        self._bound: dict[Hashable, tuple[Tensor, Node, int]] = {}  # with the writes that its node has seen
        self._constants: dict[Hashable, tuple[Tensor, Node]] = {}
        self._contents: dict[Hashable, Contents] = {}  # by storage, of those that depend on an input
        for number, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"input_{number}"))

    def __torch_dispatch__(self, op: OpOverload, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, tensors = kwargs or {}, tensors_in(args, kwargs)
        varies = any(_storage(tensor) in self._contents for tensor in tensors)
        in_place = op._schema.is_mutable and (op._schema.name.endswith("_") or "out" in kwargs) and op not in COPIES
        target: Any = written_by(op, args, kwargs)[0] if in_place else None
        writes = in_place and Tag.inplace_view not in op.tags
        arguments = self.nodes_of((args, kwargs)) if varies else None
        if in_place:
            self._keep_constants(target)
        if varies and writes and _storage(target) not in self._contents:
            whole = target.detach().as_strided([storage_size(target)], [1], 0)
            self._contents[_storage(whole)] = Contents([(Place.of(whole), constant(self.graph, whole.clone()))])
        result = self.run(op, args, kwargs)
        if arguments is None:
            return result
        if _needs_the_host(op, tensors, result):
            self.obstacle = f"The model's operators depend on its input, through {op}"
        if in_place:
            node = self._out_of_place(op, target, *arguments)
        else:
            node = arguments[0][0] if op in COPIES else self.graph.call_function(ANY_LAYOUT.get(op, op), *arguments)
        node.meta.setdefault("with_gradient", [getattr(value, "requires_grad", False) for value in args])
        if writes:
            self._contents[_storage(target)].writes.append((Place.of(target), node))
        self._bind(target if writes else result, node)
        return result

    def nodes_of(self, values: Any) -> Any:
        return map_aggregate(values, lambda value: self._node(value) if isinstance(value, Tensor) else value)

    def values(self) -> dict[Node, Tensor]:
        """But for those overwritten. Of a tensor and its detached twin the first counts, which has the gradient."""
        return {
            node: tensor
            for key, (tensor, node, writes_seen) in reversed(self._bound.items())
            if key == _identity(tensor) and writes_seen == len(self._contents[_storage(tensor)].writes)
        }

    def _node(self, tensor: Tensor) -> Node:
        key = _identity(tensor)
        _, node, writes_seen = self._bound.get(key, (None, None, 0))
        contents = self._contents.get(_storage(tensor))
        if contents and writes_seen < len(contents.writes):
            try:
                node = contents.read(tensor) if not node or contents.has_changed(tensor, writes_seen) else node
            except RuntimeError as error:
                self.fault, node = error, self.graph.call_function(aten.alias.default, (contents.writes[-1][1],))
            self._bind(tensor, node)
        if node is None and key not in self._constants:
            self._constants[key] = tensor, constant(self.graph, tensor)
        return node or self._constants[key][1]

    def _bind(self, value: Any, node: Node) -> None:
        if isinstance(value, Tensor):
            node.meta["like"] = like(value)
            contents = self._contents.setdefault(_storage(value), Contents([(Place.of(value), node)]))
            self._bound[_identity(value)] = value, node, len(contents.writes)
        elif isinstance(value, tuple | list):
            for position, item in enumerate(value):
                self._bind(item, self.graph.call_function(operator.getitem, (node, position)))

    def _keep_constants(self, overwritten: Tensor) -> None:
        for key, (tensor, node) in list(self._constants.items()):
            if _storage(tensor) == _storage(overwritten):
                node.meta["constant"] = tensor.clone()
                del self._constants[key]

    def _out_of_place(self, op: OpOverload, target: Tensor, args: Any, kwargs: Any) -> Node:
        if op is aten.copy_.default:  # its twin has no gradient
            source = args[1]
            spread = self.graph.call_function(aten.expand.default, (source, list(target.shape)))
            spread.meta["like"] = source.meta["like"].expand(target.shape)
            return self.graph.call_function(aten._to_copy.default, (spread,), {"dtype": target.dtype})
        if twin := _twin(op):
            # `bernoulli_` has a default that its twin lacks.
            pairs = [
                *zip((each for each in op._schema.arguments if not each.is_out), twin._schema.arguments, strict=True)
            ]
            named = {own.name: own.default_value for own, its in pairs[len(args) :] if not its.has_default_value()}
            node = self.graph.call_function(
                twin, args, named | {name: kwargs[name] for name in kwargs if name != "out"}
            )
            if not _may_change_type(op, target, args, kwargs):
                return node
            node.meta["like"] = like(target)
            return self.graph.call_function(aten._to_copy.default, (node,), {"dtype": target.dtype})
        self.obstacle = f"The model overwrites a tensor with {op}"
        return self.graph.call_function(op, (self.graph.call_function(aten.clone.default, args[:1]), *args[1:]), kwargs)


@cache
def _twin(in_place: OpOverload) -> OpOverload | None:
    def takes(op: OpOverload) -> list[Any]:
        return [(argument.name, argument.type) for argument in op._schema.arguments if not argument.is_out]

    packet = getattr(aten, in_place._schema.name.removeprefix("aten::").removesuffix("_"), None)
    overloads = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((op for op in overloads if not op._schema.is_mutable and takes(op) == takes(in_place)), None)


def _may_change_type(in_place: OpOverload, target: Tensor, args: Any, kwargs: Any) -> bool:
    """Whether its twin could give another type than `target` has: a comparison does, and so may a wider operand."""
    types = (node.meta["like"].dtype for node in args if isinstance(node, Node))
    is_widened = any(torch.promote_types(dtype, target.dtype) != target.dtype for dtype in types)
    return is_widened or "out" in kwargs or in_place._schema.name.removeprefix("aten::").startswith(COMPARISONS)


def written_by(op: OpOverload, args: Any, kwargs: Any) -> list[Tensor]:
    if not op._schema.is_mutable:
        return []
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    return tensors_in([given.get(each.name) for each in op._schema.arguments if each.is_write])


def tensors_in(*values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    map_aggregate(values, lambda value: found.append(value) if isinstance(value, Tensor) else None)
    return found


def _storage(tensor: Tensor) -> Hashable:
    return tensor.untyped_storage() if torch._C._has_storage(tensor) else id(tensor)


def _identity(tensor: Tensor) -> Hashable:
    """`tensor.data = other` gives a tensor another storage, and no operator shows it."""
    return id(tensor), _storage(tensor)


def _needs_the_host(op: OpOverload, tensors: list[Tensor], result: Any) -> bool:
    """Whether values decide a number, a shape or a branch in Python, or are copied off their device."""
    if op in (aten.index.Tensor, aten.index_put_.default, aten.index_put.default):
        is_masked = any(index.dtype in (torch.bool, torch.uint8) for index in tensors[1:])
        return is_masked and (op is aten.index.Tensor or not tensors[0].is_cpu)
    if op is aten._to_copy.default:
        return bool(result.device != tensors[0].device)
    return Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags
