"""Any result as a PNG, SVG or PDF image."""

import io
import os
import threading
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from flatness.errors import FlatnessError, named, nearest
from flatness.reports.plots.checks import draw_comparison, draw_history
from flatness.reports.plots.formats import plot_format
from flatness.reports.plots.landscapes import draw_landscapes
from flatness.reports.plots.layout import NARROW, WIDE, arrange
from flatness.reports.plots.rankings import draw_ranking
from flatness.reports.plots.results import draw_results
from flatness.reports.plots.studies import draw_study
from flatness.reports.plots.text import POINTS, families
from flatness.schema.checks import Comparison
from flatness.schema.rankings import Ranking
from flatness.schema.results import Landscape, Result
from flatness.schema.service import Check
from flatness.schema.studies import StudyResult

# A mapping puts several results, or several landscapes, on one plot under its keys.
Subject = Result | Landscape | Mapping[str, Result | Landscape] | StudyResult | Ranking | Comparison | Sequence[Check]

THEMES = {"light": ("#ffffff", "#1c2330", "#e3e7ee"), "dark": ("#171c24", "#dfe5ee", "#2c3442")}  # paper, ink, grid

_lock = threading.Lock()  # matplotlib's settings are global


class Plot(Figure):
    """It keeps its theme when it is saved, and a notebook shows it without pyplot."""

    theme = "light"

    def savefig(self, *arguments: Any, **options: Any) -> None:
        with _styled(self.theme):
            super().savefig(*arguments, **options)

    def encoded(self, image_format: str, dpi: int = 130) -> bytes:
        self.savefig(file := io.BytesIO(), format=image_format, dpi=dpi)
        return file.getvalue()

    def _repr_png_(self) -> bytes:
        return self.encoded("png", 100)


def plot(
    subject: Subject, path: str | os.PathLike[str] | None = None, theme: str = "light", *, narrow: bool = False
) -> Figure:
    """A matplotlib Figure, also written to a `path` of .png, .svg or .pdf. `narrow` suits a column of a paper."""
    if theme not in THEMES:
        raise FlatnessError("invalid_request", f"Unknown theme {theme!r}. {nearest(theme, THEMES)}")
    figure = figure_of(subject, theme, narrow)
    if path is not None:
        try:
            Path(path).write_bytes(figure.encoded(plot_format(Path(path))))
        except OSError as error:
            raise named(error) from error
    return figure


def rendered(
    subject: Subject, image_format: str, theme: str = "light", *, narrow: bool = False, title: str = ""
) -> bytes:
    return figure_of(subject, theme, narrow, title).encoded(image_format, 260 if narrow else 130)


def figure_of(subject: Subject, theme: str = "light", narrow: bool = False, title: str = "") -> Plot:
    """`narrow` is one column, for a phone. `title` may be any text."""
    with _styled(theme):
        FigureCanvasAgg(figure := Plot((NARROW if narrow else WIDE, 1)))
        figure.theme = theme
        arrange(figure, title, _draw(figure, subject))
    return figure


@contextmanager
def _styled(theme: str) -> Iterator[None]:
    with _lock, matplotlib.rc_context(_style(*THEMES[theme])), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that no font here has
        yield


def _draw(figure: Figure, subject: Subject) -> list[str]:
    """Draw the panels, and give the captions."""
    if isinstance(subject, StudyResult):
        return draw_study(figure, subject)
    if isinstance(subject, Ranking):
        return draw_ranking(figure, subject)
    if isinstance(subject, Comparison):
        return draw_comparison(figure, subject)
    if isinstance(subject, Sequence):
        return draw_history(figure, subject)
    by_name: Any = subject if isinstance(subject, Mapping) else {"": subject}
    for kind, draw in ((Landscape, draw_landscapes), (Result, draw_results)):
        if all(isinstance(each, kind) for each in by_name.values()):
            return draw(figure, by_name)
    raise FlatnessError("invalid_request", "Measurements and landscapes cannot share a plot. Draw each kind alone.")


def _style(paper: str, ink: str, grid: str) -> Any:
    shades = matplotlib.color_sequences["tab20"]
    inked = ("text.color", "axes.labelcolor", "xtick.color", "ytick.color")
    return {
        **dict.fromkeys(("figure.facecolor", "axes.facecolor"), paper),
        **dict.fromkeys(inked, ink),
        **dict.fromkeys(("grid.color", "axes.edgecolor"), grid),
        **dict.fromkeys(("axes.spines.top", "axes.spines.right", "legend.frameon"), False),
        "axes.grid": True,
        "axes.prop_cycle": f"cycler(color={[*shades[::2], *shades[1::2]]})",
        "axes.titlepad": 8,
        **dict.fromkeys(("figure.autolayout", "figure.constrained_layout.use"), False),
        "font.family": families(),
        "font.size": POINTS,
        **dict.fromkeys(("legend.borderpad", "legend.borderaxespad"), 0),
        "legend.columnspacing": 1,
        "legend.handlelength": 1.6,
        "legend.handletextpad": 0.4,
        "lines.markersize": 4,
        "svg.fonttype": "none",  # the viewer's fonts draw the text
        "text.hinting": "no_hinting",  # so that text is as wide at every resolution
        "pdf.fonttype": 42,  # publishers refuse the default, Type 3
        "text.parse_math": False,  # a name with dollar signs stays text
    }
