from torch import Tensor
from torch.nn.functional import softplus

from flatness.engine.runner.goal import Goal, Loss


class CrossEntropy(Loss):
    """−log softmax(z)[y] = softplus(logsumexp(z[rivals]) − z[y])."""

    def margins(self, logits: Tensor, goal: Goal) -> Tensor:
        return (logits - (logits * goal.own).sum(1, keepdim=True) + goal.rivals).logsumexp(1)

    def of_margins(self, margins: Tensor) -> Tensor:
        # In float64, so that where in a batch an example stands cannot change its last digit in float32.
        return softplus(margins.double(), threshold=40).float()

    def rates(self, margins: Tensor) -> Tensor:
        return margins.sigmoid()
