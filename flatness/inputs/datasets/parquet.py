"""Parquet files in the Hugging Face layout: a column of image files, and one of class numbers."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from flatness import limits
from flatness.errors import FlatnessError
from flatness.inputs.datasets.arrays import split_of
from flatness.inputs.datasets.images import decode_images
from flatness.inputs.datasets.split import Split
from flatness.schema.datasets import Decoding

LABEL_COLUMNS = ("label", "labels", "fine_label", "target", "y")


def read_parquet(path: Path, decoding: Decoding) -> Split:
    with pq.ParquetFile(path) as file:
        metadata = file.metadata
        unpacked = sum(metadata.row_group(group).total_byte_size for group in range(metadata.num_row_groups))
        if unpacked > limits.UNPACKED_BYTES or metadata.num_rows > limits.DATASET_EXAMPLES:
            raise FlatnessError(
                "dataset_too_large",
                f"The file has {metadata.num_rows} rows in {unpacked / limits.GIB:.1f} GiB. The limits are "
                f"{limits.DATASET_EXAMPLES} and {limits.UNPACKED_BYTES // limits.GIB} GiB: use a part of the data.",
                413,
            )
        images, labels = _columns(file.schema_arrow)
        numbers = file.read([labels], use_threads=False).column(0).to_pylist()
        return split_of(decode_images(_files(file, images), len(numbers), decoding), np.array(numbers))


def _columns(schema: pa.Schema) -> tuple[str, str]:
    images = [field.name for field in schema if _holds_files(field.type)]
    labels = [name for name in schema.names if name.lower() in LABEL_COLUMNS]
    if len(images) != 1 or len(labels) != 1:
        raise FlatnessError(
            "unknown_dataset_layout",
            f"The file has the columns {', '.join(schema.names[:12])[:300]}. "
            "It needs exactly one column of images (a struct with `bytes`) and one named `label`.",
        )
    return images[0], labels[0]


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        kind = kind.field("bytes").type
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _files(file: pq.ParquetFile, column: str) -> Iterator[tuple[str, bytes]]:
    batches = file.iter_batches(256, columns=[column], use_threads=False)
    for row, cell in enumerate(cell for batch in batches for cell in batch.column(0).to_pylist()):
        content = cell["bytes"] if isinstance(cell, dict) else cell
        if content is None:
            raise FlatnessError(
                "invalid_images", f"Row {row} holds no image, at most its path. Save the file with the images embedded."
            )
        yield f"row {row}", content
