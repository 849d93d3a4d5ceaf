"""Two randomised defences, to put before any classifier."""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad


class Noisy(nn.Module):
    """Gaussian noise on every pixel of every image."""

    def __init__(self, spread: float) -> None:
        super().__init__()
        self.spread = spread

    def forward(self, images: Tensor) -> Tensor:
        return (images + self.spread * torch.randn_like(images)).clamp(0, 1)


class Shifted(nn.Module):
    """One random shift of up to `most` pixels each way, for the whole batch."""

    def __init__(self, most: int) -> None:
        super().__init__()
        self.most = most

    def forward(self, images: Tensor) -> Tensor:
        top, left = int(torch.randint(2 * self.most + 1, ())), int(torch.randint(2 * self.most + 1, ()))
        return pad(images, [self.most] * 4, "replicate")[
            ..., top : top + images.shape[2], left : left + images.shape[3]
        ]
