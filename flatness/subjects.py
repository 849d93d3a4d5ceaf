"""The models of one call, from whatever the user named, and the options that come with them."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flatness.decisions.studies.naming import names_of
from flatness.errors import FlatnessError
from flatness.inputs.checkpoints import needs_building
from flatness.inputs.classes import read_classes
from flatness.schema.models import Building, is_on_a_hub

if TYPE_CHECKING:
    from flatness.engine.building.models import Built
    from flatness.engine.model.loading import Model as Model
else:
    Model = object  # a path, a hub's name or an nn.Module, which cannot be named without torch

Shape = tuple[int, ...]  # channels, height, width

SIZES = ("resize", "crop")
MUST_AGREE = (*SIZES, "interpolation")


class Subjects:
    """Models that are measured on the same images. Only those that have to be built need torch here."""

    def __init__(self, models: Iterable[Model | None], options: Mapping[str, Any]) -> None:
        given = {name: value for name, value in options.items() if value is not None}
        self._building = Building.parse({name: given.pop(name) for name in Building.model_fields if name in given})
        self._normalises = "normalize" not in given
        if isinstance(given.get("classes"), str | os.PathLike):
            given["classes"] = read_classes(Path(given["classes"]))
        self._from_hubs = {str(model): self._built(str(model)) for model in models if is_on_a_hub(model)}
        self.options = _brought(self._from_hubs, given) | given

    def is_a_checkpoint(self, model: Model) -> bool:
        """Whether it is a file that a server would take as it is."""
        return isinstance(model, str | os.PathLike) and not needs_building(model, self._building)

    def loadable(self, model: Model) -> Model:
        if not isinstance(model, str | os.PathLike) or self.is_a_checkpoint(model):
            return model
        return (self._from_hubs.get(str(model)) or self._built(model)).module

    @contextmanager
    def as_file(self, model: Model, shape: Shape | None) -> Iterator[Path]:
        """A checkpoint that needs no code of the user's, for images of `shape`."""
        if isinstance(model, str | os.PathLike) and self.is_a_checkpoint(model):
            yield Path(model)
            return
        from flatness.engine.building.exporting import export

        shape = shape or (self._from_hubs[str(model)].shape if is_on_a_hub(model) else None)
        if shape is None or len(shape) != 3:
            raise FlatnessError(
                "invalid_request", "To export this model, give the `shape` of its images, as in --shape 3x32x32."
            )
        with tempfile.TemporaryDirectory() as folder:
            module: Any = self.loadable(model)
            export(module, (shape[0], shape[1], shape[2]), file := Path(folder, "model.pt2"))
            yield file

    def _built(self, model: str | os.PathLike[str]) -> "Built":
        from flatness.engine.building.models import build

        return build(model, self._building, normalises=self._normalises)


def name_of(model: Model) -> str:
    if isinstance(model, str | os.PathLike):
        return str(model) if is_on_a_hub(model) else Path(model).name
    return type(model).__name__


def names_among(models: Sequence[Model]) -> list[str]:
    """Their own names, with as much of a file's path as tells it from the others."""
    names = [*map(name_of, models)]
    files = [model for model in models if isinstance(model, str | os.PathLike)]
    if len({*names}) == len(names):
        return names
    if len(files) < len(models):
        return [f"{name} {number}" for number, name in enumerate(names, 1)]
    return [
        short.removesuffix(Path(name).suffix) + Path(name).suffix
        for short, name in zip(names_of(files), names, strict=True)
    ]


def _brought(models: "Mapping[str, Built]", given: Mapping[str, Any]) -> dict[str, Any]:
    """A user who gives a size takes charge of both sizes, and of the rest where the models differ."""
    brought: dict[str, Any] = {}
    for built in reversed([*models.values()]):
        brought |= {name: value for name, value in built.options.items() if value is not None}
    lists = {name: built.options["classes"] for name, built in models.items() if built.options.get("classes")}
    if "classes" not in given and not all(_mostly_agree(each, brought["classes"]) for each in lists.values()):
        raise FlatnessError(
            "invalid_request",
            f"{' and '.join(lists)} have other classes, or another order of them. Measure each by itself.",
        )
    if given.keys() & SIZES:
        return {name: value for name, value in brought.items() if name not in SIZES}
    recipes = {
        name: " ".join(
            f"--{key} {_typed(own)}" for key in MUST_AGREE if key not in given and (own := built.options.get(key))
        )
        for name, built in models.items()
    }
    if len({*recipes.values()}) > 1:
        listed = "; ".join(f"{name} has {recipe or 'none'}" for name, recipe in recipes.items())
        raise FlatnessError(
            "invalid_request",
            f"The models must see the same images to be compared, but prepare them differently: {listed}. "
            "Give one of these for all, or measure each by itself.",
        )
    return brought | ({"keeps_fitted": True} if brought.keys() & SIZES else {})


def _mostly_agree(first: Sequence[str], second: Sequence[str]) -> bool:
    """Libraries word a few of ImageNet's classes differently."""
    pairs = ([re.findall(r"\w+", name.lower())[:1] for name in pair] for pair in zip(first, second, strict=False))
    return len(first) == len(second) and sum(ours == theirs for ours, theirs in pairs) >= 0.95 * len(first)


def _typed(value: object) -> str:
    return "x".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
