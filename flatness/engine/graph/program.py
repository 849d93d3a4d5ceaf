"""A recorded graph as two functions: one for each new set of weights, and one for each batch."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from flatness.engine.graph.recording import aten, descendants

Function = Callable[..., Sequence[Tensor]]


def generated(graph: Graph) -> Function:
    """`graph` as plain Python, which any torch can run."""
    constants = {}
    for node in graph.find_nodes(op="get_attr"):
        node.target, constants[node.name] = node.name, node.meta["constant"].detach()
    return GraphModule(constants, graph).forward


class Program:
    """The first `outputs` results of a `graph` whose first input is the weights."""

    def __init__(self, graph: Graph, outputs: int, batch_inputs: int, as_function: Callable[[Graph], Function]) -> None:
        weights, *batch = graph.find_nodes(op="placeholder")
        results: Any = graph.output_node().args[0]
        needed = _ancestors(results[:outputs])
        per_batch = descendants(*batch)
        once = [node for node in graph.nodes if node in needed and node not in per_batch and node is not weights]
        each = [node for node in graph.nodes if node in needed and node in per_batch and node not in batch]
        used = {source for node in each for source in node.all_input_nodes} | {*results[:outputs]}
        handed_over = [node for node in (weights, *once) if node in used]
        self.prepare = as_function(_subgraph([weights], once, handed_over))
        self.run = as_function(_subgraph([*handed_over, *batch[:batch_inputs]], each, results[:outputs]))


def _ancestors(results: Sequence[Node]) -> set[Node]:
    found = set(results)
    for node in reversed(results[0].graph.nodes):
        if node in found:
            found.update(node.all_input_nodes)
    return found


def _subgraph(inputs: Sequence[Node], body: Sequence[Node], results: Sequence[Node]) -> Graph:
    graph, kept = Graph(), {*body}
    copies = {node: graph.placeholder(f"given_{number}") for number, node in enumerate(inputs)}
    for node in body:
        copies[node] = graph.node_copy(node, copies.__getitem__)
        if node.target is aten.convolution_backward.default:
            wanted = {user.args[1] for user in node.users if user in kept}
            copies[node].update_arg(10, [position in wanted for position in range(3)])
    graph.output([copies[node] for node in results])
    return graph
