"""What every search maximises: a loss of a model on a sample, within a threat."""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import torch
from torch import Tensor

from flatness.engine.runner.goal import Goal, Loss
from flatness.engine.runner.passes import Passes
from flatness.engine.runner.runner import Runner
from flatness.engine.search.noise import Noise
from flatness.engine.search.threats import Threat
from flatness.inputs.datasets.split import Array

Value = TypeVar("Value")


@dataclass(frozen=True)
class Objective:
    """Searches name examples by `rows`: a tensor of positions in the sample, on the model's device."""

    runner: Runner
    pixels: Tensor  # as stored: uint8 takes a quarter of the room
    labels: Tensor
    threat: Threat
    seed: int
    noise: Noise
    keeps_points: bool = False  # also those under the worst ν, which take as much room as the sample

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def loss(self) -> Loss:
        return self.runner.loss

    @property
    def rows(self) -> Tensor:
        return torch.arange(len(self), device=self.labels.device)

    def within(self, epsilon: float) -> Self:
        return replace(self, threat=replace(self.threat, epsilon=epsilon))

    def first(self, count: int) -> Self:
        return replace(self, pixels=self.pixels[:count], labels=self.labels[:count])

    def images(self, rows: Tensor | slice) -> Tensor:
        return as_images(self.pixels[rows] if isinstance(rows, slice) else rows_of(self.pixels, rows))

    def goal(self, rows: Tensor | slice, targets: Tensor | None = None) -> Goal:
        return Goal.of(self.labels[rows], self.runner.classes, targets)

    def margins(self, logits: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        return self.loss.margins(logits, self.goal(rows))

    def seed_for(self, *purpose: object) -> int:
        """A seed of its own for each use, so that no draw depends on the batching or on what else is measured."""
        return int.from_bytes(hashlib.blake2b(repr((self.seed, *purpose)).encode(), digest_size=7).digest())

    def normals(self, *purpose: object) -> Tensor:
        return self.noise.normals(self.seed_for(*purpose))

    def random_start(self, rows: Tensor, *purpose: object) -> Tensor:
        return self.threat.random_start(self.images(rows), [self.seed_for(*purpose, row) for row in rows.tolist()])

    def batches(self, work: Callable[[Tensor], Value], rows: Tensor | None = None) -> Iterator[Value]:
        """`work` on each batch of `rows` (by default, of the whole sample)."""
        rows = self.rows if rows is None else rows
        return self.runner.map(work, rows.split(self.runner.plan.batch) if len(rows) else ())

    def logits(self, model: Passes, points: Tensor | None = None) -> Tensor:
        """Of the whole sample: at `points`, or by default at the images themselves."""
        batches = self.batches(
            lambda rows: model.logits(self.images(rows) if points is None else rows_of(points, rows))
        )
        return torch.cat(list(batches))

    def losses(self, model: Passes, points: Tensor | None = None) -> Tensor:
        return self.loss.of_margins(self.margins(self.logits(model, points)))


def as_pixels(images: Array, device: torch.device) -> Tensor:
    return torch.from_numpy(images).to(device).contiguous(memory_format=torch.channels_last)


def as_images(pixels: Tensor) -> Tensor:
    return pixels if pixels.is_floating_point() else pixels.float().div_(255)


def exported(tensor: Tensor) -> Tensor:
    """A copy as users expect one: on the CPU, in the usual layout, and a view of nothing."""
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def rows_of(points: Tensor, rows: Tensor) -> Tensor:
    """`points[rows]`, copied a row at a time: plain indexing of a channels-last tensor goes pixel by pixel."""
    return points.permute(0, 2, 3, 1).index_select(0, rows).permute(0, 3, 1, 2)


def put_rows(points: Tensor, rows: Tensor, values: Tensor) -> None:
    points.permute(0, 2, 3, 1).index_copy_(0, rows, values.permute(0, 2, 3, 1))


def leads(logits: Tensor, labels: Tensor) -> Tensor:
    """How far each class is ahead of the right one, whose own entry is -inf."""
    return (logits - logits.gather(1, labels[:, None])).scatter(1, labels[:, None], -torch.inf)


def joined(batches: Iterator[Sequence[Tensor]]) -> list[Tensor]:
    """Batches of several results each, as one tensor per result."""
    return [torch.cat(parts) for parts in zip(*batches, strict=True)]
