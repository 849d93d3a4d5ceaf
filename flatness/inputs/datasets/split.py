"""A split of a dataset in its one stored form, and the samples that are taken from it."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save_file

from flatness.schema.datasets import Contents
from flatness.schema.settings import ResolvedOptions

Array = NDArray[Any]


@dataclass(frozen=True)
class Sample:
    """The examples that a job measures, in an order that depends on their content alone."""

    images: Array
    labels: Array
    positions: Array  # in the file that they came from
    classes: int  # of the whole split
    sha256: str


@dataclass(frozen=True)
class Split:
    """Images (N×C×H×W, uint8 or float32 in [0, 1]) in an order whose every prefix is a fair sample."""

    images: Array
    labels: Array
    positions: Array

    @classmethod
    def of(cls, images: Array, labels: Array) -> Self:
        """Keep the file's order, unless that order follows the classes."""
        if not _follows_classes(labels):
            return cls(images, labels, np.arange(len(labels)))
        order = _interleaved(labels, _digests(images, labels))
        return cls(images[order], labels[order], order)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def contents(self) -> Contents:
        first = self.images[:1]
        return Contents(
            examples=len(self), classes=self.labels.max() + 1, shape=first.shape[1:], dtype=first.dtype.name
        )

    def sample(self, options: ResolvedOptions) -> Sample:
        """The examples that `options` ask for."""
        count = options.examples
        rows = slice(len(self) - count, len(self)) if options.held_out else slice(0, count)
        images, labels = self.images[rows], self.labels[rows]
        digests = _digests(images, labels)
        order = np.argsort(digests, kind="stable")
        sha256 = hashlib.sha256(repr(images.shape).encode() + digests[order].tobytes()).hexdigest()
        return Sample(images[order], labels[order], self.positions[rows][order], self.contents.classes, sha256)

    def save(self, path: Path) -> None:
        save_file({name: np.ascontiguousarray(array) for name, array in vars(self).items()}, path)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Images stay on disk until a sample needs them."""
        file: Any = safe_open(path, framework="numpy")
        return cls(file.get_slice("images"), file.get_tensor("labels"), file.get_tensor("positions"))


def _digests(images: Array, labels: Array) -> Array:
    pairs = zip(images, labels.astype("<i8"), strict=True)
    return np.array([hashlib.sha256(image.tobytes() + label.tobytes()).digest() for image, label in pairs], "S32")


def _follows_classes(labels: Array) -> bool:
    """Whether neighbours share a class far more often than they would in a shuffled file."""
    steps = np.diff(labels)
    shuffled = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2)
    return bool((steps >= 0).all() or (steps <= 0).all() or np.mean(steps != 0) < 0.6 * shuffled)


def _interleaved(labels: Array, digests: Array) -> Array:
    """Spread each class evenly over the whole order. Digests shuffle it the same way whatever form the file had."""
    by_class = np.lexsort((digests, labels))
    sizes = np.bincount(labels)
    ranks = np.empty(len(labels))
    ranks[by_class] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[by_class]]
    return np.lexsort((digests, (ranks + 0.5) / sizes[labels]))
