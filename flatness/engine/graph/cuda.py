"""CUDA graphs: one launch for a whole pass, where a small model would otherwise wait for Python."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class Replayed:
    """`function`, captured at its first call. Later calls must bring tensors of the same shapes."""

    def __init__(self, function: Callable[..., Sequence[Tensor]]) -> None:
        self._function = function
        self._replay: Callable[[], None] | None = None
        self._inputs: list[Tensor] = []
        self._outputs: Sequence[Tensor] = ()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._replay is None:
            self._inputs = [tensor.clone() for tensor in inputs]
            self._replay, self._outputs = capture(lambda: self._function(*self._inputs))
        torch._foreach_copy_(self._inputs, list(inputs))
        self._replay()
        return [output.clone() for output in self._outputs]


def capture(work: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that does `work` again, and the tensors that it then fills."""
    # cuDNN and cuBLAS allocate their workspaces on first use, which must not happen during a capture.
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        outputs = work()
    return graph.replay, outputs
