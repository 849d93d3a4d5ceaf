"""Run a graph in TorchScript's interpreter, which needs the GIL once per pass and not once per operator.

Threads that each run their own small batch would otherwise spend more time waking one another than computing.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

_C: Any = torch._C

# TorchScript has these as their numbers in the C++ enumerations.
NUMBERS: dict[object, int] = {
    torch.uint8: 0,
    torch.int8: 1,
    torch.int16: 2,
    torch.int32: 3,
    torch.int64: 4,
    torch.float32: 6,
    torch.float64: 7,
    torch.complex64: 9,
    torch.bool: 11,
    torch.bfloat16: 15,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.strided: 0,
}


def has_interpreter() -> bool:
    graph = Graph()
    graph.output([graph.placeholder("given")])
    try:
        interpreted(graph)(torch.zeros(()))
    except Exception:  # a torch without TorchScript
        return False
    return True


def interpreted(graph: Graph) -> Callable[..., Sequence[Tensor]]:
    """`graph` may hold only operators and `getitem`, with tensors as its inputs and a list of them as its output."""
    script = _C.Graph()
    values: dict[Node, Any] = {}

    def create(kind: str, inputs: Sequence[Any], types: Sequence[Any]) -> list[Any]:
        node = script.insertNode(script.create(kind, inputs, len(types)))
        return [output.setType(type_) for output, type_ in zip(node.outputs(), types, strict=True)]

    def argument(value: Any, expected: Any) -> Any:
        if isinstance(value, Node):
            return values[value]
        if value is None:
            return script.insertConstant(None)
        expected = expected.getElementType() if expected.kind() == "OptionalType" else expected
        if isinstance(value, list | tuple):
            items = [argument(item, expected.getElementType()) for item in value]
            return create("prim::ListConstruct", items, [expected])[0]
        if expected.kind() == "TensorType":  # a number, as in `x * 2`
            return script.insertConstant(torch.tensor(value))
        return script.insertConstant(float(value) if expected.kind() == "FloatType" else NUMBERS.get(value, value))

    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = script.addInput().setType(_C.TensorType.get())
        elif node.op == "get_attr":
            values[node] = script.insertConstant(node.meta["constant"].detach())
        elif node.op == "output":
            script.registerOutput(argument(node.args[0], _C.ListType.ofTensors()))
        elif node.target is operator.getitem:
            source, position = values[node.args[0]], node.args[1]
            values[node] = (
                source[position]
                if isinstance(source, list)
                else create("aten::__getitem__", [source, script.insertConstant(position)], [_C.TensorType.get()])[0]
            )
        else:
            schema = node.target._schema
            given = dict(zip((parameter.name for parameter in schema.arguments), node.args, strict=False)) | node.kwargs
            inputs = [argument(given.get(each.name, each.default_value), each.type) for each in schema.arguments]
            outputs = create(schema.name, inputs, [result.type for result in schema.returns])
            values[node] = outputs[0] if len(outputs) == 1 else outputs
    function = _C._create_function_from_graph("forward", script)

    def run(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):  # its profiling and fusing cost more than they save
            results: Sequence[Tensor] = function(*inputs)
            return results

    return run
