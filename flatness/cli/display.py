"""The terminal: results on standard output, progress on standard error."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime

from pydantic import BaseModel
from pydantic_core import to_json
from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from flatness.decisions.saturation import epsilon_text
from flatness.errors import printable
from flatness.reports.wording import Table
from flatness.schema.results import OnProgress, Progress

COLOURS = {
    "passed": "green",
    "succeeded": "green",
    "best": "green",
    "regressed": "red",
    "failed": "red",
    "undecided": "yellow",
}


def print_json(value: object) -> None:
    sys.stdout.buffer.write(to_json(value, indent=2) + b"\n")


def show(*parts: Table | str | None) -> None:
    """Users' text is never read as markup."""
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    for part in filter(None, parts):
        if isinstance(part, str):
            console.print(_text(part), soft_wrap=True)
            continue
        table = RichTable(title=_text(part.title), title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        for column in part.columns:
            table.add_column(column, overflow="fold")
        for row in part.rows:
            table.add_row(*(_text(cell, COLOURS.get(cell, "")) for cell in row))
        console.print(table)


def show_list(items: Iterable[BaseModel], columns: Sequence[str], *, as_json: bool) -> None:
    listed = list(items)
    if as_json:
        return print_json(listed)
    rows = [tuple(_cell(getattr(item, column)) for column in columns) for item in listed]
    return show(Table("", tuple(column.replace("_", " ") for column in columns), rows) if rows else "There are none.")


@contextmanager
def progress_bar() -> Iterator[OnProgress]:
    """A bar on a terminal. In a log, a line for each stage."""
    if not sys.stderr.isatty():
        stages = set()

        def log_stage(progress: Progress) -> None:
            if progress.stage not in stages:
                stages.add(progress.stage)
                print(f"{progress.fraction:4.0%} {_text(progress.stage)}", file=sys.stderr)

        yield log_stage
        return
    from rich import progress as bars

    words = (bars.TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("left", "stage"))
    with bars.Progress(
        bars.BarColumn(), bars.TaskProgressColumn(), *words, console=Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=1, stage="starting", left="")

        def update(progress: Progress) -> None:
            left = "" if progress.seconds_left is None else f"{progress.seconds_left:.0f} s left"
            bar.update(task, completed=progress.fraction, stage=_text(progress.stage), left=left)

        yield update


def _text(text: str, style: str = "") -> Text:
    return Text(printable(text), style)


def _cell(value: object) -> str:
    if isinstance(value, datetime):
        return f"{value.astimezone():%Y-%m-%d %H:%M}"
    if isinstance(value, list):  # a baseline's runs
        return ", ".join(f"{run.name} ({run.checkpoint[:12]})" for run in value)
    if isinstance(value, float):  # a baseline's ε
        return epsilon_text(value)
    if isinstance(value, dict):
        return ", ".join(f"{key}={each}" for key, each in value.items())
    return "×".join(map(str, value)) if isinstance(value, tuple) else "" if value is None else str(value)
