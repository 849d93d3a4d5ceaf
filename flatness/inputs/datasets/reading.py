"""Read a dataset file of any supported kind."""

from pathlib import Path

from flatness.errors import FlatnessError, last_line
from flatness.inputs.archives import GIT_LFS_SIGNATURE, ZIP_SIGNATURE, first_bytes, git_lfs_pointer, open_zip
from flatness.inputs.datasets.folders import read_folders
from flatness.inputs.datasets.npz import read_npz
from flatness.inputs.datasets.split import Split
from flatness.schema.datasets import Decoding


def read_split(path: Path, decoding: Decoding) -> Split:
    """The file's content tells its kind: an upload has no name."""
    head = first_bytes(path)
    try:
        if head.startswith(b"PAR1"):
            from flatness.inputs.datasets.parquet import read_parquet  # pyarrow is slow to import

            return read_parquet(path, decoding)
        if head.startswith(ZIP_SIGNATURE):
            with open_zip(path) as archive:
                is_npz = archive.namelist() and all(name.endswith(".npy") for name in archive.namelist())
                return read_npz(archive, decoding) if is_npz else read_folders(archive, decoding)
    except FlatnessError:
        raise
    except Exception as error:  # zlib, NumPy, Arrow and Pillow each have their own ways to meet a damaged file
        raise FlatnessError(
            "damaged_dataset", f"The file cannot be read ({last_line(error)}). Save or download it again."
        ) from error
    if head.startswith(GIT_LFS_SIGNATURE):
        raise git_lfs_pointer()
    raise FlatnessError(
        "not_a_dataset",
        "This file is not an .npz file, a Parquet file or a ZIP of class folders. "
        "Make one with `numpy.savez(path, x=images, y=labels)`.",
    )
