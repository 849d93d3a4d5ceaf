"""What a gradient pass climbs."""

from typing import NamedTuple, Self

import torch
from torch import Tensor


class Goal(NamedTuple):
    """For each example, the margin of its rivals over its own class: logsumexp(rivals' logits) − own logit.

    With every other class as a rival, cross-entropy is the softplus of that margin. The two rise together, but the
    margin's gradient does not underflow on a confident example.
    """

    own: Tensor  # one-hot
    rivals: Tensor  # 0 for a rival, else -inf

    @classmethod
    def of(cls, labels: Tensor, classes: int, targets: Tensor | None = None) -> Self:
        """Against `targets`. Where a target is the label itself, or none is given, every other class is a rival."""
        every = torch.arange(classes, device=labels.device)
        own = every == labels[:, None]
        aimed = own if targets is None else every == targets[:, None]
        is_rival = aimed.where(~(aimed & own).any(1, keepdim=True), ~own)
        return cls(own.float(), is_rival.float().log())

    def slope(self, logits: Tensor) -> Tensor:
        """The gradient at the logits. It has cross-entropy's size, since one ν weighs all examples against another."""
        size = (self.own * (1 - logits.softmax(1)).clamp_min(1e-6)).sum(1, keepdim=True)
        return ((logits + self.rivals).softmax(1) - self.own) * size

    def padded(self, size: int) -> "Goal":
        """With rows that have no class of their own, and so no gradient."""
        missing = size - len(self.own)
        return Goal(*(torch.nn.functional.pad(part, (0, 0, 0, missing)) for part in self)) if missing else self
