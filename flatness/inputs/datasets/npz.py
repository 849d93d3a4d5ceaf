"""NumPy's `.npz` files."""

import zipfile

import numpy as np

from flatness.errors import FlatnessError
from flatness.inputs.datasets.arrays import split_of
from flatness.inputs.datasets.images import refitted
from flatness.inputs.datasets.split import Array, Split
from flatness.schema.datasets import Decoding

IMAGE_NAMES = ("x", "images", "image", "imgs", "data", "inputs", "arr_0")
LABEL_NAMES = ("y", "labels", "label", "targets", "target", "arr_1")


def read_npz(archive: zipfile.ZipFile, decoding: Decoding) -> Split:
    members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}
    for pattern in (f"{{}}_{decoding.split}", f"{decoding.split}_{{}}", "{}"):
        images, labels = (
            [members[pattern.format(name)] for name in names if pattern.format(name) in members]
            for names in (IMAGE_NAMES, LABEL_NAMES)
        )
        if len(images) == len(labels) == 1:
            split = split_of(_array(archive, images[0]), _array(archive, labels[0]))
            if decoding.is_plain:
                return split
            in_file_order = np.argsort(split.positions)
            return Split.of(refitted(split.images[in_file_order], decoding), split.labels[in_file_order])
    raise FlatnessError(
        "unknown_dataset_layout",
        f"The file has the arrays {', '.join(list(members)[:12])[:300]}. For the split '{decoding.split}', name one "
        f"pair `x` and `y`, `images` and `labels`, or `x_{decoding.split}` and `y_{decoding.split}`.",
    )


def _array(archive: zipfile.ZipFile, name: str) -> Array:
    with archive.open(name) as member:
        return np.lib.format.read_array(member, allow_pickle=False)
