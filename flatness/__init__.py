"""Robustness and flatness of image classifiers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from flatness.client.client import Client
    from flatness.errors import FlatnessError
    from flatness.library.checking import check
    from flatness.library.measuring import landscape, measure
    from flatness.library.studying import compare, study
    from flatness.reports.plots.drawing import plot
    from flatness.training.tracker import Tracker

__version__ = "0.1.0"
__all__ = ["Client", "FlatnessError", "Tracker", "check", "compare", "landscape", "measure", "plot", "study"]

_HOMES = {
    "Client": "client.client",
    "FlatnessError": "errors",
    "Tracker": "training.tracker",
    "plot": "reports.plots.drawing",
    "check": "library.checking",
    "compare": "library.studying",
    "landscape": "library.measuring",
    "measure": "library.measuring",
    "study": "library.studying",
}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    """Import on first use: torch takes seconds, and a client needs none of it."""
    if name not in __all__:
        raise AttributeError(f"module 'flatness' has no attribute '{name}'")
    return getattr(import_module(f"flatness.{_HOMES[name]}"), name)
