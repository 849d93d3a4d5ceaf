"""An outcome as a notebook shows it: its tables, its sentences and its plot."""

from base64 import b64encode
from html import escape

from flatness.reports.plots.drawing import rendered
from flatness.reports.showing import Outcome, in_full
from flatness.reports.wording import Table

MOST_ROWS = 40


def as_html(outcome: Outcome) -> str:
    parts = (_table(part) if isinstance(part, Table) else f"<p>{escape(part)}</p>" for part in in_full(outcome))
    picture = b64encode(rendered(outcome, "png")).decode()
    plot = f'<img src="data:image/png;base64,{picture}" alt="Its plot" style="max-width: min(100%, 56em)">'
    # These classes keep a name's dollar signs from being set as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}{plot}</div>'


def _table(table: Table) -> str:
    def line(cells: tuple[str, ...], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body, left = "".join(line(row, "td") for row in table.rows[:MOST_ROWS]), len(table.rows) - MOST_ROWS
    rest = f"<p>And {left} more rows: see to_pandas().</p>" if left > 0 else ""
    head = f"<caption>{escape(table.title)}</caption><thead>{line(table.columns, 'th')}</thead>"
    return f"<table>{head}<tbody>{body}</tbody></table>{rest}"
