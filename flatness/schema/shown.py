"""What lets a result show itself in a terminal, a notebook or a paper."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from flatness.schema.figures import Figures

if TYPE_CHECKING:
    from pandas import DataFrame


def _reports(name: str) -> Any:
    """They rest on the schema, and some take long to import, so they are looked up when they are needed."""
    return import_module(f"flatness.reports.{name}")


class Shown(Figures):
    def __str__(self) -> str:
        return "\n".join(_reports("showing").brief(self))

    __repr__ = __str__

    def _repr_html_(self) -> str:
        html: str = _reports("notebooks").as_html(self)
        return html

    def to_pandas(self, part: str | None = None) -> "DataFrame":
        """Its main table. `part` names another of its fields, such as `per_example`, `per_class` or `methods`."""
        return _reports("frames").frame_of(self, part)


class Publishable(Shown):
    def to_csv(self) -> str:
        """A row for each checkpoint or model. No cell can be taken for a spreadsheet's formula."""
        rows: str = _reports("showing").as_csv(self)
        return rows

    def to_latex(self) -> str:
        """Its main table, for the package booktabs."""
        latex: str = _reports("latex").as_latex(self)
        return latex
