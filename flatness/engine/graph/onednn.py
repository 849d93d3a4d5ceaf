"""On a CPU, swap a graph's convolutions and matrix products for direct calls of oneDNN.

PyTorch's own route repacks the weights on every call, and multiplies matrices with a library that reaches half the
speed on AMD processors. The packing that is added here depends on the weights alone, so `Program` does it once per ν.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from flatness.engine.graph.recording import aten, remove_unused
from flatness.engine.graph.transposition import pair, separate_input_gradients

mkldnn = torch.ops.mkldnn


def use_onednn(graph: Graph) -> None:
    separate_input_gradients(graph)
    for node in list(graph.nodes):
        if node.target is aten.convolution.default and node.meta["like"].ndim == 4:
            (_transposed_convolution if node.args[6] else _convolution)(graph, node)
        elif node.target in (aten.mm.default, aten.addmm.default) and not node.kwargs:
            _linear(graph, node)
    remove_unused(graph)


def _only_user(node: Node, operator: Any) -> Node | None:
    users = list(node.users)
    return users[0] if len(users) == 1 and users[0].target is operator and not users[0].kwargs else None


def _replace(graph: Graph, last: Node, operator: Any, *args: Any) -> None:
    """Let one call stand for the nodes up to `last`."""
    with graph.inserting_before(last):
        replacement = graph.call_function(operator, args)
    replacement.meta["like"] = last.meta["like"]
    last.replace_all_uses_with(replacement)
    last.args = ()  # so that nothing is fused into it a second time


def _convolution(graph: Graph, node: Node) -> None:
    """With the residual addition and the ReLU that follow it."""
    args: Any = node.args
    features, weight, bias, stride, padding, dilation, _, _, groups = args
    geometry = (pair(padding), pair(stride), pair(dilation), groups)
    with graph.inserting_before(node):
        shape = list(features.meta["like"].shape)
        packed = graph.call_function(mkldnn._reorder_convolution_weight.default, (weight, *geometry, shape))
    addition = _only_user(node, aten.add.Tensor)
    others = [other for other in addition.all_input_nodes if other is not node] if addition else []
    if addition and others and _same_form(others[0], node):
        relu = _only_user(addition, aten.relu.default)
        tail: Any = ("add", None, "relu" if relu else None, [], None)
        operator = mkldnn._convolution_pointwise.binary
        _replace(graph, relu or addition, operator, features, others[0], packed, bias, *geometry, *tail)
        addition.args = ()
    else:
        relu = _only_user(node, aten.relu.default)
        operator = mkldnn._convolution_pointwise.default
        _replace(graph, relu or node, operator, features, packed, bias, *geometry, "relu" if relu else "none", [], "")


def _transposed_convolution(graph: Graph, node: Node) -> None:
    args: Any = node.args
    features, weight, bias, stride, padding, dilation, _, unreached, groups = args
    geometry = (pair(padding), pair(unreached), pair(stride), pair(dilation), groups)
    with graph.inserting_before(node):
        packing = (weight, *geometry, list(features.meta["like"].shape))
        packed = graph.call_function(mkldnn._reorder_convolution_transpose_weight.default, packing)
    operator = mkldnn._convolution_transpose_pointwise.default
    _replace(graph, node, operator, features, packed, bias, *geometry, "none", [], "")


def _linear(graph: Graph, node: Node) -> None:
    args: Any = node.args
    bias, features, weight = args if len(args) == 3 else (None, *args)
    if bias is not None and bias.meta["like"].shape != node.meta["like"].shape[1:]:
        return
    with graph.inserting_before(node):
        rows = graph.call_function(aten.contiguous.default, (graph.call_function(aten.t.default, (weight,)),))
    relu = _only_user(node, aten.relu.default)
    operator = mkldnn._linear_pointwise.default
    _replace(graph, relu or node, operator, features, rows, bias, "relu" if relu else "none", [], "")


def _same_form(first: Node, second: Node) -> bool:
    ours, theirs = first.meta["like"], second.meta["like"]
    return bool(ours.shape == theirs.shape and ours.dtype == theirs.dtype)
