"""A request's fields as a form's, so that each option is declared once."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, get_args

from pydantic import BaseModel

from app.pages.language import for_people
from flatness.reports import wording
from flatness.reports.wording import typed, unusual
from flatness.schema.choices import NORMS
from flatness.schema.datasets import Centring, Interpolation
from flatness.schema.settings import Direction, Precision, Preset

CHOICES: dict[str, Mapping[str, str]] = {
    "norm": {name: norm.symbol for name, norm in NORMS.items()},
    **wording.CHOICES,
    **{
        field: {name: name for name in get_args(names)}
        for field, names in {
            "preset": Preset,
            "precision": Precision,
            "direction": Direction,
            "interpolation": Interpolation,
            "centring": Centring,
        }.items()
    },
    "device": {"any": "any", "gpu": "wait for a GPU"},
}


class Field(NamedTuple):
    name: str
    is_a_switch: bool
    choices: Mapping[str, str]
    default: str
    hint: str


def fields_of(model: type[BaseModel], *, but: Collection[str] = ()) -> Iterator[Field]:
    for name, field in model.model_fields.items():
        if name not in but:
            hint = "" if name in CHOICES else for_people(field.description or "")
            yield Field(name, field.annotation is bool, CHOICES.get(name, {}), typed(name, field.default), hint)


def filled_from(request: BaseModel, prefix: str = "") -> dict[str, str]:
    """What to type to get `request` again."""
    return {prefix + name: typed(name, value) for name, value in unusual(request).items()}
