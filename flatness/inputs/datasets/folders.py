"""A ZIP file with a folder per class, numbered as torchvision's `ImageFolder` numbers them."""

import zipfile

import numpy as np

from flatness import limits
from flatness.errors import FlatnessError
from flatness.inputs.datasets.arrays import split_of
from flatness.inputs.datasets.images import SUFFIXES, decode_images
from flatness.inputs.datasets.split import Split
from flatness.schema.datasets import Decoding

SPLIT_FOLDERS = {"train", "training", "test", "testing", "val", "valid", "validation"}

Parts = tuple[str, ...]


def read_folders(archive: zipfile.ZipFile, decoding: Decoding) -> Split:
    members = {tuple(member.filename.replace("\\", "/").split("/")): member for member in archive.infolist()}
    # Finder, Explorer and notebooks leave their own files among the user's.
    paths = [path for path in members if not any(part.startswith(".") or part == "__MACOSX" for part in path)]
    files = [path for path in paths if path[-1].lower().endswith(SUFFIXES)]
    root = _root(files, decoding.split)
    depth = len(root)
    # An empty folder is a class too: leaving it out would renumber the classes after it.
    classes = sorted({path[depth] for path in paths if path[:depth] == root and len(path) > depth + 1})
    numbers = {name: number for number, name in enumerate(classes)}
    files = sorted(path for path in files if path[:depth] == root)
    if stray := [path for path in files if len(path) == depth + 1]:
        raise _layout(f"{'/'.join(stray[0])[:200]!r} is in no class's folder.")
    if max(members[path].file_size for path in files) > 4 * limits.PHOTOGRAPH_PIXELS:
        raise FlatnessError("dataset_too_large", "An image file in the archive is over 256 MB. Scale it down.", 413)
    contents = (("/".join(path), archive.read(members[path])) for path in files)
    labels = np.array([numbers[path[depth]] for path in files])
    return split_of(decode_images(contents, len(files), decoding), labels)


def _root(files: list[Parts], split: str) -> Parts:
    """The folder that holds the classes."""
    if not files:
        raise _layout("The archive holds no images.")
    root: Parts = ()
    while all(len(path) > len(root) + 2 for path in files):
        folders = {path[len(root)].lower(): path[len(root)] for path in files}
        if len({path[len(root)] for path in files}) == 1:
            root = files[0][: len(root) + 1]
        elif split in folders and (folders.keys() - {split}) & SPLIT_FOLDERS:
            root = (*root, folders[split])
            files = [path for path in files if path[: len(root)] == root]
        elif len(folders.keys() & SPLIT_FOLDERS) > 1:
            raise _layout(f"The archive has the splits {', '.join(sorted(folders))[:200]}, but not '{split}'.")
        else:
            break
    if {path[len(root)].lower() for path in files} <= SPLIT_FOLDERS | {"images"}:
        raise _layout("The images are not in folders by class.")
    return root


def _layout(finding: str) -> FlatnessError:
    return FlatnessError(
        "unknown_dataset_layout", f"{finding} Pack the images as CLASS/image.png, or as SPLIT/CLASS/image.png."
    )
