"""Options that several commands share. Those of a request come from its pydantic model, so each is declared once."""

import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel
from typer import Argument, Option

from flatness.errors import FlatnessError
from flatness.schema.studies import Labels

Command = TypeVar("Command", bound=Callable[..., None])

FORMS = "TorchScript, torch.export or ONNX file, a file of weights, timm:NAME or hf:REPOSITORY."
Model = Annotated[str, Argument(help=f"A {FORMS}")]
Models = Annotated[list[str], Argument(help=f"Each a {FORMS}")]
Server = Annotated[str | None, Option(metavar="URL", help="A flatness server. Default: the one on this machine.")]
WorkServer = Annotated[str | None, Option(metavar="URL", help="Let this server do the work, and not this process.")]
Dataset = Annotated[
    str,
    Option(
        metavar="NAME_OR_FILE", help="A built-in or uploaded name, a folder, or an .npz, Parquet, ZIP, tar or CSV file."
    ),
]
Device = Annotated[
    str | None, Option(help="cpu or cuda:N. Default: a GPU if there is one. On a server, cuda asks for one.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as JSON, and nothing else.")]
Plot = Annotated[Path | None, Option(metavar="FILE", help="Draw the result into a .png, .svg or .pdf file.")]
LabelPairs = Annotated[
    list[str] | None, Option("--label", metavar="KEY=VALUE", help="Such as commit=4e1f. Repeatable.")
]
ImageShape = Annotated[
    str | None, Option(metavar="CxHxW", help="Of the images, to export a model that has to be built.")
]
Limit = Annotated[int, Option(min=1, help="How many to show, newest first.")]


def with_options_of(*models: type[BaseModel]) -> Callable[[Command], Command]:
    """Give a command that takes `**options` an option for each field. They arrive as text, for the model to read."""

    def decorate(command: Command) -> Command:
        own = [p for p in inspect.signature(command).parameters.values() if p.kind is not p.VAR_KEYWORD]
        added = {parameter.name: parameter for model in models for parameter in _parameters(model)}
        command.__signature__ = inspect.Signature([*own, *added.values()])  # type: ignore[attr-defined]
        command.__annotations__ |= {name: parameter.annotation for name, parameter in added.items()}
        return command

    return decorate


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def exporting(shape: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """For a command that stores a model, and so has no dataset to take the shape from."""
    if shape and not re.fullmatch("([1-9][0-9]{0,3}[x×,]){2}[1-9][0-9]{0,3}", shape):
        raise FlatnessError(
            "invalid_request", f"shape: {shape[:50]!r} is not channels, height and width, such as 3x32x32."
        )
    return given(options) | {"shape": shape and tuple(map(int, re.split("[x×,]", shape)))}


def labels_of(pairs: list[str] | None) -> Labels:
    """Values stay text: a commit may look like a number."""
    for pair in pairs or ():
        if "=" not in pair:
            raise FlatnessError("invalid_request", f"The label {pair!r} must be KEY=VALUE.")
    return {key.strip(): value for key, _, value in (pair.partition("=") for pair in pairs or ()) if value}


def writable(*paths: Path | None) -> None:
    """Fail now, and not after the work."""
    for path in filter(None, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise FlatnessError("unusable_path", f"{path} is a folder. Give a file's name.")


def _parameters(model: type[BaseModel]) -> Iterator[inspect.Parameter]:
    for name, field in model.model_fields.items():
        flag, is_switch = f"--{name.replace('_', '-')}", field.annotation is bool
        default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
        text = f"{field.description or ''} {'' if is_switch or default in (None, '') else f'Default: {default}.'}"
        option = Option(flag, help=text.replace("`", "").strip(), metavar="", rich_help_panel=model.__name__)
        annotation: Any = Annotated[bool | None, option] if is_switch else Annotated[str | None, option]
        yield inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
