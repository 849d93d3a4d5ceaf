"""From a row of a table in `schema/choices.py` to its class."""

from importlib import import_module
from typing import Any


def class_in(package: str, name: str, base: type) -> Any:
    """The one subclass of `base` in the module `name` of `package`."""
    module = import_module(f"{package}.{name}")
    defined = (each for each in vars(module).values() if getattr(each, "__module__", None) == module.__name__)
    (kind,) = (each for each in defined if isinstance(each, type) and issubclass(each, base))
    return kind
