"""Tell what a checkpoint file is, without running any of it. This module does not import torch."""

import re
import zipfile
import zlib
from pathlib import Path
from typing import Literal

from flatness.errors import FlatnessError
from flatness.inputs.archives import GIT_LFS_SIGNATURE, ZIP_SIGNATURE, first_bytes, git_lfs_pointer, open_zip

Format = Literal["torchscript", "export"]

EXPORT = (
    '`torch.jit.script(model.eval()).save("model.pt")` or '
    '`torch.export.save(torch.export.export(model.eval(), (images,)), "model.pt2")`'
)
FOREIGN = {
    rb"\x89HDF": "an HDF5 (Keras) file",
    rb"....TFL3": "a TensorFlow Lite model",
    rb"\x1f\x8b|BZh|\xfd7zXZ|.{257}ustar": "a compressed or tar archive, which must be unpacked first",
    rb"\s*<": "a web page, as a failed download leaves",
    rb"\x93NUMPY": "a NumPy array",
    rb"\Z": "empty",
}


def checkpoint_format(path: Path) -> Format:
    """The format of a checkpoint that can be measured. For any other file, an error that says what it is."""
    head = first_bytes(path)
    if head.startswith(ZIP_SIGNATURE):
        with open_zip(path) as archive:
            return _archive_format(archive)
    if head.startswith(GIT_LFS_SIGNATURE):
        raise git_lfs_pointer()
    if head[8:10] == b'{"':
        raise _state_dict("a safetensors file")
    if re.match(rb"\x80[\x02-\x05]", head):
        with path.open("rb") as file:
            raise _pickle(file.read(2**20))
    if re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a]", head):
        raise FlatnessError(
            "onnx_model", f"This is an ONNX model, which gives no gradients. Export the PyTorch model with {EXPORT}."
        )
    kinds = (kind for signature, kind in FOREIGN.items() if re.match(signature, head, re.DOTALL))
    raise _not_a_checkpoint(next(kinds, "of an unknown kind"))


def _archive_format(archive: zipfile.ZipFile) -> Format:
    # PyTorch puts everything under one folder, named after the file.
    members = {name.partition("/")[2]: name for name in archive.namelist()}
    if "constants.pkl" in members and "data.pkl" in members:
        return "torchscript"
    if any(name.startswith("data/aotinductor/") for name in members):
        raise _not_a_checkpoint("an AOTInductor package, which is compiled and gives no gradients")
    if "archive_format" in members or "serialized_exported_program.json" in archive.namelist():
        return "export"
    if "data.pkl" in members:
        try:
            with archive.open(members["data.pkl"]) as pickle:
                raise _pickle(pickle.read(2**20))
        except (zipfile.BadZipFile, zlib.error, RuntimeError, EOFError, ValueError, OSError):
            raise _not_a_checkpoint("a damaged `torch.save` archive") from None
    if all(name.endswith(".npy") for name in archive.namelist()):
        raise _not_a_checkpoint("an .npz file of arrays, perhaps the dataset")
    raise _not_a_checkpoint(f"a ZIP archive of other files, such as {archive.namelist()[0][:80]!r}: unpack it first")


def _pickle(start: bytes) -> FlatnessError:
    if b"_forward_hooks" not in start:  # an attribute of every nn.Module
        return _state_dict("a state dict or a training checkpoint")
    return FlatnessError(
        "pickled_module",
        "This is a pickled module (`torch.save(model)`), which needs your source code to load. Where that code is, "
        f"run `model = torch.load(path, weights_only=False)`, then {EXPORT}.",
    )


def _state_dict(kind: str) -> FlatnessError:
    return FlatnessError(
        "state_dict",
        f"This is {kind}: weights without the model's code. "
        f"Build the model, run `model.load_state_dict(weights)`, then {EXPORT}.",
    )


def _not_a_checkpoint(kind: str) -> FlatnessError:
    return FlatnessError(
        "not_a_checkpoint", f"This file is {kind}. A checkpoint is TorchScript or a torch.export file: {EXPORT}."
    )
