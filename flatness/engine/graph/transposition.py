"""The gradient for a convolution's input, as the quickest convolution that gives it.

That gradient is a transposed convolution, whose kernels are slow with a stride or with few channels.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn.functional import pad

from flatness.engine.graph.recording import aten, record

VECTOR_WIDTH = 16  # output channels that one instruction computes


def pair(values: Any) -> list[int]:
    return list(values) * (2 // len(values))


def separate_input_gradients(graph: Graph) -> None:
    """`convolution_backward` is left with the gradients for the weights."""
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        result = next((user for user in node.users if user.args[1] == 0), None)
        if result is not None and result.meta["like"].ndim == 4 and not node.args[7]:
            with graph.inserting_before(node):
                replacement = _input_gradient(graph, node.args, result.meta["like"])
            result.replace_all_uses_with(replacement)
            graph.erase_node(result)
    for node in graph.find_nodes(op="call_function", target=aten.add.Tensor):
        _add_shortcut_in_place(graph, node)


def _input_gradient(graph: Graph, args: Any, like: Tensor) -> Node:
    gradient, _, weight, _, stride, padding, dilation, _, _, groups, _ = args
    stride, padding, dilation, kernel = pair(stride), pair(padding), pair(dilation), weight.meta["like"].shape[2:]
    spans = [gap * (taps - 1) for gap, taps in zip(dilation, kernel, strict=True)]
    square = len({*stride}) == len({*padding}) == len({*kernel}) == groups == max(dilation) == 1
    if square and kernel[0] >= stride[0] and (like.shape[1] <= 4 or (stride[0] > 1 and kernel[0] % stride[0] == 0)):
        return _by_tiles(graph, gradient, weight, stride[0], padding[0], like)
    margins = [span - margin for span, margin in zip(spans, padding, strict=True)]
    if stride == [1, 1] and min(margins) >= 0:

        def mirrored(weight: Tensor) -> Tensor:
            swapped: Tensor = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
            return swapped.flip(2, 3).contiguous(memory_format=torch.channels_last)

        geometry = (stride, margins, dilation, False, [0, 0], groups)
        return _call(
            graph, like, aten.convolution.default, gradient, _inlined(graph, mirrored, weight), None, *geometry
        )
    sides = zip(like.shape[2:], padding, spans, stride, strict=True)
    unreached = [(length + 2 * margin - span - 1) % step for length, margin, span, step in sides]
    geometry = (stride, padding, dilation, True, unreached, groups)
    return _call(graph, like, aten.convolution.default, gradient, weight, None, *geometry)


def _by_tiles(graph: Graph, gradient: Node, weight: Node, stride: int, padding: int, like: Tensor) -> Node:
    """One ordinary convolution computes a square tile of pixels as its channels, and a shuffle lays them out."""
    count, channels, height, width = like.shape
    hop = max(int((VECTOR_WIDTH / channels) ** 0.5) // stride, 1)  # outputs from one tile to the next
    tile, taps = hop * stride, weight.meta["like"].shape[2]
    # Pixel `r` of a tile of the padded image takes tap `r - stride * d` from the output `d` past the tile's first.
    margin = (taps - 1) // stride
    tap = torch.arange(tile)[:, None] - stride * torch.arange(-margin, hop)
    tap = tap.where((tap >= 0) & (tap < taps), taps)
    rows, columns = ((outputs + margin) // hop for outputs in gradient.meta["like"].shape[2:])
    missing = max(padding + height - rows * tile, padding + width - columns * tile, 0)
    extra = -(-missing // tile)  # oneDNN pads both sides alike, so add whole tiles and cut the first ones off again
    rows, columns, first = rows + 2 * extra, columns + 2 * extra, padding + extra * tile

    def tile_kernel(weight: Tensor) -> Tensor:
        kernel = pad(weight, (0, 1, 0, 1))[:, :, tap[:, None, :, None], tap[None, :, None, :]]
        return kernel.permute(2, 3, 1, 0, 4, 5).flatten(0, 2).contiguous(memory_format=torch.channels_last)

    def untiled(tiles: Tensor) -> Tensor:
        pixels = tiles.permute(0, 2, 3, 1).reshape(count, rows, columns, tile, -1).transpose(2, 3)
        image = pixels.reshape(count, rows * tile, columns * tile, channels).permute(0, 3, 1, 2)
        return image[:, :, first : first + height, first : first + width]

    geometry = ([hop] * 2, [margin + extra * hop] * 2, [1, 1], False, [0, 0], 1)
    tiles_like = torch.empty(count, tile * tile * channels, rows, columns, dtype=like.dtype, device="meta")
    kernel = _inlined(graph, tile_kernel, weight)
    return _inlined(
        graph, untiled, _call(graph, tiles_like, aten.convolution.default, gradient, kernel, None, *geometry)
    )


def _add_shortcut_in_place(graph: Graph, addition: Node) -> None:
    """The gradient through a strided 1×1 shortcut is mostly zeros. Add the rest into the main branch's."""
    branches = sorted(addition.all_input_nodes, key=lambda node: _kernel_taps(node))
    if addition.kwargs or len(branches) != 2 or [min(_kernel_taps(node), 2) for node in branches] != [1, 2]:
        return
    args: Any = branches[0].args
    gradient, weight, bias, (down, across), padding, *_, groups = args
    if bias is not None or max(padding) or groups > 1:
        return
    like, full = gradient.meta["like"], addition.meta["like"]
    sparse = torch.empty(len(like), full.shape[1], *like.shape[2:], dtype=full.dtype, device="meta")
    geometry = ([1, 1], [0, 0], [1, 1], False, [0, 0], 1)
    with graph.inserting_before(addition):
        kernel = _inlined(graph, lambda weight: weight.transpose(0, 1).contiguous(), weight)
        rest = _call(graph, sparse, aten.convolution.default, gradient, kernel, None, *geometry)
        main = _call(graph, full, aten.contiguous.default, branches[1], memory_format=torch.channels_last)
        steps = torch.empty(full.shape, device="meta", memory_format=torch.channels_last).stride()
        strided = [*steps[:2], steps[2] * down, steps[3] * across]
        places = _call(graph, sparse, aten.as_strided.default, main, list(sparse.shape), strided)
        added = _call(graph, sparse, aten.add_.Tensor, places, rest)
        addition.replace_all_uses_with(
            _call(graph, full, aten.as_strided.default, added, list(full.shape), list(steps))
        )


def _kernel_taps(node: Node) -> int:
    """Of a transposed 2-D convolution that has one use; else 0."""
    if node.target is not aten.convolution.default or not node.args[6] or len(node.users) != 1:
        return 0
    like: Tensor = node.args[1].meta["like"]  # type: ignore[union-attr]
    return like[0, 0].numel() if like.ndim == 4 else 0


def _call(graph: Graph, like: Tensor, operator: Any, *args: Any, **kwargs: Any) -> Node:
    node = graph.call_function(operator, args, kwargs)
    node.meta["like"] = like
    return node


def _inlined(graph: Graph, function: Callable[[Tensor], Tensor], argument: Node) -> Node:
    """Add the operators of `function(argument)` to the graph."""
    like = argument.meta["like"]
    part = record(function, torch.empty(like.shape, dtype=like.dtype, memory_format=torch.channels_last)).graph
    result: Any = graph.graph_copy(part, {part.find_nodes(op="placeholder")[0]: argument})
    return result  # type: ignore[no-any-return]
