"""The weights that ν moves, as one vector."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Layers:
    """How a vector of weights divides into layers. A bias is a layer of its own."""

    names: Sequence[str]
    shapes: Sequence[torch.Size]

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes]

    def split(self, vector: Tensor) -> list[Tensor]:
        """Views of `vector`, each in its layer's shape."""
        parts = vector.split(self.sizes) if self.sizes else ()
        return [part.view(shape) for part, shape in zip(parts, self.shapes, strict=True)]
