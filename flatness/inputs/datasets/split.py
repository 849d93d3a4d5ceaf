"""A split of a dataset, whatever form it came in, and the samples that are taken from it."""

import hashlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from flatness.errors import printable
from flatness.schema.datasets import Contents
from flatness.schema.settings import ResolvedOptions

Array = NDArray[Any]

# The probes may look at more examples than a small job measures: as many as have so many pixels.
PROBED_PIXELS, FEWEST_PROBED, MOST_PROBED = 2**21, 32, 512


@dataclass(frozen=True)
class Unread:
    """Images that are read only when they are asked for, by an array of rows."""

    read: Callable[[Array], Array]

    def __getitem__(self, rows: Array) -> Array:
        return self.read(rows)


@dataclass(frozen=True)
class Names:
    classes: Sequence[str] = ()  # by label
    files: Sequence[str] = ()  # by example
    is_guessed: bool = False  # the labels are only the places of the classes' names in sorted order
    class_count: int = 0  # if the labels at hand do not show it

    def of(self, rows: Array) -> Self:
        return replace(self, files=[self.files[row] for row in rows.tolist()] if self.files else ())

    def of_class(self, label: int) -> str | None:
        return printable(self.classes[label]) or None if label < len(self.classes) else None


@dataclass(frozen=True)
class Sample:
    """The examples that a job measures, in an order that depends on their content alone."""

    images: Array
    labels: Array
    positions: Array  # in the file that they came from
    names: Names
    sha256: str


@dataclass(frozen=True)
class Split:
    """Images (N×C×H×W, uint8 or float32 in [0, 1]) in an order whose every prefix is a fair sample."""

    images: Array | Unread
    labels: Array
    positions: Array
    names: Names = field(default_factory=Names)

    @classmethod
    def of(cls, images: Array | Unread, labels: Array, names: Names | None = None) -> Self:
        """Keep the file's order, unless that order follows the classes."""
        names = names or Names()
        if not _follows_classes(labels):
            return cls(images, labels, np.arange(len(labels)), names)
        order = _dealt_out(labels, names.files)
        return cls(Unread(lambda rows: images[order[rows]]), labels[order], order, names.of(order))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def class_count(self) -> int:
        return max(int(self.labels.max()) + 1, self.names.class_count)

    @property
    def contents(self) -> Contents:
        first = self.images[np.arange(1)]
        return Contents(examples=len(self), classes=self.class_count, shape=first.shape[1:], dtype=first.dtype.name)

    @property
    def probed(self) -> int:
        _, height, width = self.contents.shape
        return min(max(PROBED_PIXELS // (height * width), FEWEST_PROBED), MOST_PROBED, len(self))

    @property
    def sha256(self) -> str:
        """Of all that a result could depend on. It reads every image."""
        images = self.images[np.arange(len(self))]
        described = repr((images.shape, self.positions.tolist(), self.names)).encode()
        return hashlib.sha256(described + digests(images, self.labels).tobytes()).hexdigest()

    def part(self, *jobs: ResolvedOptions) -> Self:
        """Only what `jobs` need of the split's two ends. They find the same in it as in the whole."""
        head = max([self.probed, *(job.examples for job in jobs if not job.held_out)])
        tail = max((job.examples for job in jobs if job.held_out), default=0)
        if head + tail >= len(self):
            return self
        kept = np.r_[:head, len(self) - tail : len(self)]
        names = replace(self.names.of(kept), class_count=self.class_count)
        return type(self)(Unread(lambda rows: self.images[kept[rows]]), self.labels[kept], self.positions[kept], names)

    def read(self) -> Self:
        """With its images in memory."""
        return replace(self, images=self.images[np.arange(len(self))]) if isinstance(self.images, Unread) else self

    def sample(self, options: ResolvedOptions) -> Sample:
        """The examples that `options` ask for."""
        rows = np.arange(options.examples) + (len(self) - options.examples if options.held_out else 0)
        images = self.images[rows]
        order = np.argsort(own := digests(images, self.labels[rows]), kind="stable")
        sha256 = hashlib.sha256(repr(images.shape).encode() + own[order].tobytes()).hexdigest()
        rows = rows[order]
        return Sample(images[order], self.labels[rows], self.positions[rows], self.names.of(rows), sha256)


def digests(images: Array, labels: Array) -> Array:
    pairs = zip(images, labels.astype("<i8"), strict=True)
    return np.array([hashlib.sha256(image.tobytes() + label.tobytes()).digest() for image, label in pairs], "S32")


def in_natural_order(name: str) -> str:
    """A key that sorts `2.png` before `10.png`."""
    return re.sub("[0-9]+", lambda digits: f"{len(digits[0].lstrip('0')):03}{digits[0].lstrip('0')}", name)


def _follows_classes(labels: Array) -> bool:
    """Whether neighbours share a class far more often than they would in a shuffled file."""
    steps = np.diff(labels)
    shuffled = 1 - np.sum((np.bincount(labels) / len(labels)) ** 2)
    return bool((steps >= 0).all() or (steps <= 0).all() or np.mean(steps != 0) < 0.6 * shuffled)


def _dealt_out(labels: Array, files: Sequence[str]) -> Array:
    """Spread each class, shuffled, evenly over the whole order. No image has to be read for it."""
    sizes, places = np.bincount(labels), np.arange(len(labels))

    def ranks_by(keys: Array) -> Array:
        """Within each class."""
        order, ranks = np.lexsort((keys, labels)), np.empty_like(places)
        ranks[order] = places - (np.cumsum(sizes) - sizes)[labels[order]]
        return ranks

    listed = np.argsort(sorted(range(len(files)), key=lambda row: in_natural_order(files[row]))) if files else places
    shuffled = ranks_by(_scrambled(ranks_by(listed)))
    return np.lexsort((_scrambled(labels), (shuffled + 0.5) / sizes[labels]))


def _scrambled(numbers: Array) -> Array:
    """SplitMix64's hash. NumPy's own shuffles may change between its versions."""
    bits = numbers.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return bits
