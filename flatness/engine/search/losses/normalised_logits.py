from torch import Tensor

from flatness.engine.search.losses import cross_entropy


class NormalisedLogits(cross_entropy.CrossEntropy):
    """Cross-entropy of the logits over their spread (Andriushchenko et al., 2023), which their scale cannot change."""

    fewest_classes = 3  # two logits always become −1 and 1
    dullness = 5

    def read(self, logits: Tensor) -> Tensor:
        centred = logits - logits.mean(1, keepdim=True)
        return centred * (centred.square().mean(1, keepdim=True) + 1e-24).rsqrt()
