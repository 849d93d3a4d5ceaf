"""Which image format a path asks for. A command checks this before its work, without importing matplotlib."""

from pathlib import Path

from flatness.errors import FlatnessError


def plot_format(path: Path) -> str:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise FlatnessError("invalid_request", f"A plot is a .png, .svg or .pdf file, and {path.name!r} is not.")
    return path.suffix.lower()[1:]
