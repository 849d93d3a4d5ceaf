"""How to lay a job's passes out on a device.

These are rules, not timings: a choice made by the clock would let one seed give different roundings on two runs.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph

from flatness.engine.graph.interpreter import has_interpreter
from flatness.engine.graph.recording import PRODUCTS, aten
from flatness.machine import usable_cores
from flatness.schema.results import Gain
from flatness.schema.settings import Precision

MOST_THREADS = 8  # beyond this they wait for the GIL, and more cores go to each operator instead
MOST_WEIGHTS = 2**28  # of all threads together, as each holds a few copies under its own ν
LARGE = 5e8  # operations per example, from which each operator is work enough for all the cores


@dataclass(frozen=True)
class Plan:
    batch: int  # examples in one pass
    largest_batch: int  # for work that is not cut into parts, such as the examples that share a ν
    search_type: torch.dtype = torch.float32
    gains: frozenset[Gain] = frozenset()
    threads: int = 1  # passes at a time. On a CPU, a batch per core beats sharing each operator between the cores.
    cores_per_thread: int = 1
    stacked_weights: int = 0  # with the gain "stacking": how many numbers the weights of one pass may have

    def halved(self) -> "Plan":
        largest = self.largest_batch // 2
        batch = min(self.batch, largest)
        return replace(self, batch=batch, largest_batch=largest, stacked_weights=self.stacked_weights // 2)

    def narrow_batch(self, examples: int) -> int:
        """For a few of so many `examples`. A GPU takes them all at once; a CPU has this shape for the draws anyway."""
        return self.batch if self.stacked_weights else min(group_for(examples), self.batch)

    def without(self, gains: Collection[Gain]) -> "Plan":
        return replace(self, gains=self.gains - {*gains})

    def in_python(self) -> "Plan":
        """For a model that is called anew for each pass, which holds the GIL."""
        batch = min(max(self.batch, 16), self.largest_batch)
        return Plan(batch, self.largest_batch, cores_per_thread=self.threads * self.cores_per_thread)


def plan_for(graph: Graph, batch: int, device: torch.device, examples: int, precision: Precision) -> Plan:
    """`graph` was recorded for `batch` examples."""
    operations = max(forward_operations(graph) / batch, 1)
    activations = sum(node.meta["like"].nbytes for node in graph.nodes if _holds_features(node)) / batch + 1
    short = precision == "bfloat16" or (precision == "auto" and _gains_from_bfloat16(device, operations))
    search_type = torch.bfloat16 if short else torch.float32
    gains: frozenset[Gain] = frozenset({"interpreter"} if has_interpreter() else ())
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        size = _power_of_two(min(memory / 32 / activations, 512, 2 * examples - 1))
        return Plan(size, size, search_type, gains | {"cuda_graphs", "stacking"}, stacked_weights=memory // 256)
    # Enough arithmetic to hide Python and reuse the weights; few enough features to stay in the cache.
    widest = _power_of_two(min(max(8e8 / operations, 8), 64, 2**28 / activations))
    size = min(widest, _power_of_two(examples / (16 if examples >= 512 else 8)))  # two for each part of a joint sweep
    if operations > LARGE or examples < 64:
        # One size for all passes saves a compilation, and padding.
        size = widest = _power_of_two(min(group_for(examples), 2**28 / activations))
    cores = min(usable_cores(), torch.get_num_threads())
    weights = sum(node.meta["like"].numel() for node in graph.find_nodes(op="placeholder")[1:])
    most = min(max(MOST_WEIGHTS // max(weights, 1), 1), MOST_THREADS)
    threads = 1 if operations > LARGE else cores // math.ceil(cores / most)
    if torch.backends.mkldnn.is_available():
        gains |= {"onednn"}
    return Plan(
        size,
        max(min(widest, _power_of_two(examples)), group_for(examples)),
        search_type,
        gains,
        threads,
        cores // threads,
    )


def group_for(examples: int) -> int:
    """Examples that share a random ν. Small groups give more draws, and large ones cheaper passes."""
    return next(size for size, least in ((16, 768), (8, 64), (4, 16), (2, 8), (1, 0)) if examples >= least)


def forward_operations(graph: Graph) -> int:
    """Floating-point operations in the graph's convolutions and matrix products."""
    total = 0
    for node in graph.nodes:
        if node.target in PRODUCTS:
            is_convolution = node.target is aten.convolution.default
            factor: Any = node.args[1 if is_convolution else -1]
            shape = factor.meta["like"].shape
            total += 2 * node.meta["like"].numel() * (math.prod(shape[1:]) if is_convolution else shape[-2])
    return total


def _holds_features(node: Any) -> bool:
    return node.op == "call_function" and "like" in node.meta and not getattr(node.target, "is_view", False)


def _gains_from_bfloat16(device: torch.device, operations: float) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return operations > 1e7 and torch.cpu._is_avx512_bf16_supported()


def _power_of_two(limit: float) -> int:
    return 1 << int(math.log2(max(limit, 1)))
