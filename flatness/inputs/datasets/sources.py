"""Whatever a library call or a local command names as its data."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, overload

import numpy as np

from flatness.errors import FlatnessError, nearest
from flatness.inputs.datasets.arrays import split_of
from flatness.inputs.datasets.reading import read_split
from flatness.inputs.datasets.split import Array, Split
from flatness.locations import cache_folder, replacing
from flatness.schema.datasets import BUILT_IN, Decoding, dataset_name, decoding_in, settings_in, usual_epsilon
from flatness.schema.settings import (
    LandscapeSettings,
    ResolvedLandscapeSettings,
    ResolvedOptions,
    ResolvedSettings,
    Settings,
)

# A built-in name, a file, a pair of arrays or tensors (images, labels), or a split that is already read.
Data = str | os.PathLike[str] | tuple[Any, Any] | Split


def open_split(data: Data, decoding: Decoding) -> Split:
    if isinstance(data, Split):
        return data
    if isinstance(data, tuple | list) and len(data) == 2:
        return split_of(*map(_array, data))
    if not isinstance(data, str | os.PathLike):
        raise FlatnessError(
            "not_a_dataset",
            f"A {type(data).__name__} cannot be the data. Give a built-in name, a file, or a pair (images, labels).",
        )
    path, name = Path(data), dataset_name(os.fspath(data))
    if name in BUILT_IN and not path.is_file():
        return _built_in(name, decoding)
    if not path.exists() and not path.suffix:
        raise FlatnessError(
            "unknown_dataset", f"'{data}' is neither a file nor a built-in dataset. {nearest(name, BUILT_IN)}"
        )
    return read_split(path, decoding)


@overload
def open_for(data: Data, kind: type[Settings], options: Mapping[str, Any]) -> tuple[Split, ResolvedSettings]: ...
@overload
def open_for(
    data: Data, kind: type[LandscapeSettings], options: Mapping[str, Any]
) -> tuple[Split, ResolvedLandscapeSettings]: ...
def open_for(data: Data, kind: Any, options: Mapping[str, Any]) -> tuple[Split, ResolvedOptions]:
    """Read `data`, and resolve a call's keyword `options` against it."""
    settings, split = settings_in(kind, options), open_split(data, decoding_in(options))
    return split, settings.resolved(len(split), usual_epsilon_of(data))


def usual_epsilon_of(data: Data) -> float | None:
    return usual_epsilon(data) if isinstance(data, str) else None


def fill(name: str, file: Path, decoding: Decoding) -> Split:
    """Keep `file` on this machine as a split of the built-in dataset `name`."""
    if dataset_name(name) not in BUILT_IN:
        raise FlatnessError("unknown_dataset", f"'{name}' is not a built-in dataset. {nearest(name, BUILT_IN)}")
    split = read_split(file, decoding)
    with replacing(_cached(dataset_name(name), decoding.split)) as draft:
        split.save(draft)
    return split


def _cached(name: str, split: str) -> Path:
    return cache_folder() / "datasets" / f"{name}-{split}.safetensors"


def _built_in(name: str, decoding: Decoding) -> Split:
    decoding.require_plain()
    if not _cached(name, decoding.split).exists():
        from flatness.inputs.datasets.hub import download  # huggingface_hub is slow to import

        with tempfile.TemporaryDirectory() as folder:
            fill(name, download(name, decoding.split, Path(folder)), decoding)
    return Split.load(_cached(name, decoding.split))


def _array(values: Any) -> Array:
    """`values` may be a tensor on any device."""
    return np.asarray(values.detach().cpu() if hasattr(values, "detach") else values)
