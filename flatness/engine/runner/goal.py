"""What a gradient pass climbs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

LEAST_RATE = 1e-6  # so that the gradient of a confident example does not underflow


class Goal(NamedTuple):
    """Each example's own class, and the rivals that should overtake it."""

    own: Tensor  # one-hot
    rivals: Tensor  # 0 for a rival, else -inf

    @classmethod
    def of(cls, labels: Tensor, classes: int, targets: Tensor | None = None) -> Self:
        """Against `targets`. Where a target is the label itself, or none is given, every other class is a rival."""
        every = torch.arange(classes, device=labels.device)
        own = every == labels[:, None]
        is_rival = ~own
        if targets is not None:
            is_rival &= (every == targets[:, None]) | (targets == labels)[:, None]
        return cls(own.float(), is_rival.float().log())

    def evened(self, logits: Tensor) -> "Goal":
        """With a handicap that makes all rivals equal at `logits`."""
        return Goal(self.own, self.rivals - logits + logits.amax(1, keepdim=True))

    def padded(self, size: int) -> "Goal":
        """With rows that have no class of their own, and so no gradient."""
        missing = size - len(self.own)
        return Goal(*(torch.nn.functional.pad(part, (0, 0, 0, missing)) for part in self)) if missing else self


class Loss(ABC):
    """A rising function of a margin. Searches compare margins, which still differ where the loss rounds to zero."""

    fewest_classes: ClassVar[int] = 2
    dullness: ClassVar[float] = 1  # how many times less than the cross-entropy it rises, as a share, under one attack

    def read(self, logits: Tensor) -> Tensor:
        """The logits as this loss sees them, in the same order. Margins, and all of the search, go by these."""
        return logits

    @abstractmethod
    def margins(self, logits: Tensor, goal: Goal) -> Tensor:
        """How far each example's rivals are ahead of its own class."""

    @abstractmethod
    def of_margins(self, margins: Tensor) -> Tensor:
        """The loss, where every other class is a rival."""

    @abstractmethod
    def rates(self, margins: Tensor) -> Tensor:
        """The derivative of `of_margins`."""

    def gradients(self, logits: Tensor, goal: Goal, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Of the summed loss. Each example's has its true size, since one ν weighs them against each other."""
        if not logits.requires_grad:
            return [torch.zeros_like(tensor) for tensor in inputs]
        margins = self.margins(self.read(logits), goal)
        rates = self.rates(margins.detach()).clamp_min(LEAST_RATE) * goal.own.sum(1)
        # The rates are taken inside the sum because `grad_outputs` would import sympy, which takes half a second.
        return torch.autograd.grad((margins * rates).sum(), inputs, materialize_grads=True)
