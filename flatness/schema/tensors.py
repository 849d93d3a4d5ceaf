"""The tensors behind a measurement. They are large, so they are no part of its JSON."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True, eq=False)
class Tensors:
    """All are float32, on the CPU. The last two are there if the worst case was measured."""

    points: "Tensor"  # the adversarial images, in the order of `per_example`
    worst_points: "Tensor | None" = None  # the same, under the worst ν
    worst_shift: "Mapping[str, Tensor] | None" = None  # that ν, by the names of the parameters that it is added to
