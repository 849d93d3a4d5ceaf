"""Five ways to train against an L∞ attacker: four losses of a batch, and an average of the weights."""

from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import cross_entropy, kl_div
from torch.optim.swa_utils import AveragedModel, update_bn

Method = Callable[[nn.Module, Tensor, Tensor, float], Tensor]  # the loss of a network on images and labels, at an ε

ATTACK_STEPS = 4


def ascended(loss: Callable[[Tensor], Tensor], images: Tensor, epsilon: float, start: Tensor | None = None) -> Tensor:
    """PGD on `loss`, from `start` or from a random point within ε of the images."""
    low, high = (images - epsilon).clamp_min(0), (images + epsilon).clamp_max(1)
    points = torch.lerp(low, high, torch.rand_like(images)) if start is None else start.clamp(low, high)
    for _ in range(ATTACK_STEPS if epsilon else 0):
        (gradient,) = torch.autograd.grad(loss(points.requires_grad_()), points)
        points = (points.detach() + epsilon / 2 * gradient.sign()).clamp(low, high)
    return points


def attacked(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    network.eval()
    return ascended(lambda points: cross_entropy(network(points), labels), images, epsilon)


def plain(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float, smoothing: float = 0) -> Tensor:
    """Madry et al. (2018): the cross-entropy of the attacked images."""
    points = attacked(network, images, labels, epsilon)
    return cross_entropy(network.train()(points), labels, label_smoothing=smoothing)


def label_smoothing(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float) -> Tensor:
    """Szegedy et al. (2016): a tenth of each label's probability is spread over all classes."""
    return plain(network, images, labels, epsilon, smoothing=0.1)


def trades(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float, beta: float = 6) -> Tensor:
    """Zhang et al. (2019): CE(f(x), y) + β max KL(f(x) ‖ f(x + δ))."""

    def divergence(clean: Tensor, points: Tensor) -> Tensor:
        return kl_div(network(points).log_softmax(1), clean.log_softmax(1), reduction="batchmean", log_target=True)

    start = images + 0.001 * torch.randn_like(images)  # at the images themselves, the divergence has no gradient
    points = ascended(partial(divergence, network.eval()(images).detach()), images, epsilon, start)
    clean = network.train()(images)
    return cross_entropy(clean, labels) + beta * divergence(clean, points)


def awp(network: nn.Module, images: Tensor, labels: Tensor, epsilon: float, gamma: float = 0.005) -> Tensor:
    """Adversarial weight perturbation, Wu et al. (2020): the plain loss at w + ν, with ν = γ ‖w‖ g / ‖g‖ by layer."""
    points = attacked(network, images, labels, epsilon)
    weights = {name: weight for name, weight in network.named_parameters() if weight.ndim > 1}
    spare = {name: buffer.clone() for name, buffer in network.named_buffers()}  # so batch norm counts the batch once
    loss = cross_entropy(functional_call(network.train(), spare, points), labels)
    perturbed = {
        name: weight + gamma * weight.detach().norm() * gradient / gradient.norm().clamp_min(1e-20)
        for (name, weight), gradient in zip(
            weights.items(), torch.autograd.grad(loss, [*weights.values()]), strict=True
        )
    }
    return cross_entropy(functional_call(network, perturbed, points), labels)


class WeightAverage:
    """Izmailov et al. (2018), as the moving average over the optimiser's steps that Gowal et al. (2020) use."""

    def __init__(self, network: nn.Module, optimiser: torch.optim.Optimizer, decay: float = 0.995) -> None:
        def moved(average: Tensor, weight: Tensor, earlier: Tensor | int) -> Tensor:
            # Normalised by the steps so far, or the initial weights would dominate a short run.
            return average.lerp(weight, (1 - decay) / (1 - decay ** (int(earlier) + 1)))

        self._average = AveragedModel(network, avg_fn=moved)
        optimiser.register_step_post_hook(lambda *_: self._average.update_parameters(network))

    def network(self, batches: Iterable[tuple[Tensor, Tensor]], epsilon: float) -> nn.Module:
        """With batch-norm statistics of its own, from attacked images as in training."""
        network = self._average.module
        with torch.random.fork_rng(devices=[]):  # the run that is averaged goes on as it would alone
            update_bn([attacked(network, images, labels, epsilon) for images, labels in batches], network)
        return network
