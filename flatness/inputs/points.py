"""A measurement's tensors as a safetensors file: what a job's child and `--points` write, and a server hands out."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from flatness.schema.results import Measurement
from flatness.schema.settings import ResolvedSettings
from flatness.schema.tensors import Tensors

POINTS, WORST_POINTS, SHIFT = "points", "worst_points", "worst_shift."


def save(measurement: Measurement, path: Path) -> None:
    """For one that was made with `keep_points`."""
    assert measurement.points is not None
    shift = {SHIFT + name: own for name, own in (measurement.worst_shift or {}).items()}
    tensors = {POINTS: measurement.points, WORST_POINTS: measurement.worst_points, **shift}
    arrays = {name: tensor.contiguous().numpy() for name, tensor in tensors.items() if tensor is not None}
    try:
        save_file(arrays | _examples(measurement), path, _metadata(measurement))
    except SafetensorError as error:
        raise OSError(str(error)) from None


def load(measurement: Measurement, path: Path) -> Measurement:
    """`measurement` with the tensors of its file. This imports torch."""
    file: Any = safe_open(path, framework="pt")
    found = {name: file.get_tensor(name).clone() for name in _floats(measurement)}  # else they map the file
    shift = {name.removeprefix(SHIFT): own for name, own in found.items() if name.startswith(SHIFT)}
    return measurement.with_tensors(Tensors(found[POINTS], found.get(WORST_POINTS), shift or None))


def belongs_to(path: Path, measurement: Measurement, image_shape: Sequence[int]) -> bool:
    """Whether a stranger's file holds what `save` writes for `measurement`, and nothing else. No image is read."""
    try:
        file: Any = safe_open(path, framework="numpy")  # which refuses a header that does not account for every byte
    except (SafetensorError, OSError):
        return False
    count, examples = measurement.settings.examples, _examples(measurement)
    expected = dict.fromkeys(examples, ("I64", [count])) | {
        name: ("F32", None if name.startswith(SHIFT) else [count, *image_shape]) for name in _floats(measurement)
    }
    slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
    found = {
        name: (own.get_dtype(), None if name.startswith(SHIFT) else own.get_shape()) for name, own in slices.items()
    }
    return (found, file.metadata()) == (expected, _metadata(measurement)) and all(
        np.array_equal(file.get_tensor(name), values) for name, values in examples.items()
    )


def likely_bytes(settings: ResolvedSettings, image_shape: Sequence[int], checkpoint_bytes: int) -> int:
    """Of the file, before the job has run. ν is float32, and a checkpoint's weights may take half as many bytes."""
    images = 4 * settings.examples * math.prod(image_shape)
    return 2 * (images + checkpoint_bytes) if "worst_flatness" in settings.measures else images


def _floats(measurement: Measurement) -> list[str]:
    worst = [WORST_POINTS, *(SHIFT + name for name in measurement.evidence.perturbed_layers)]
    return [POINTS, *(worst if measurement.worst_flatness else ())]


def _examples(measurement: Measurement) -> dict[str, NDArray[np.int64]]:
    examples = measurement.per_example
    return {"labels": np.array(examples.label, np.int64), "index": np.array(examples.index, np.int64)}


def _metadata(measurement: Measurement) -> dict[str, str]:
    return {"settings": measurement.settings.model_dump_json()}
