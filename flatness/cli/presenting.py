"""How a command that measures ends: with its outcome on standard output, and in the files that were asked for."""

from pathlib import Path

import flatness
from flatness.cli.display import print_json, show
from flatness.reports.showing import Outcome, in_full
from flatness.schema.results import Landscape
from flatness.schema.shown import Publishable


def present(
    outcome: Outcome | dict[str, Landscape],
    *,
    as_json: bool,
    plot: Path | None,
    csv: Path | None = None,
    latex: Path | None = None,
    in_json: Outcome | None = None,
) -> None:
    """`in_json` stands for `outcome` in the JSON, where that holds only a part of it."""
    if as_json:
        print_json(in_json or outcome)
    else:
        for name, each in outcome.items() if isinstance(outcome, dict) else [("", outcome)]:
            show(name, *in_full(each))
    if isinstance(outcome, Publishable):
        if csv:
            csv.write_text(outcome.to_csv(), "utf-8", newline="")
        if latex:
            latex.write_text(outcome.to_latex(), "utf-8")
    if plot:
        flatness.plot(outcome, plot)
