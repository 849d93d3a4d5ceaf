"""The gate's command."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from flatness.cli.options import (
    AsJson,
    Dataset,
    Device,
    LabelPairs,
    Model,
    Plot,
    WorkServer,
    labels_of,
    with_options_of,
    writable,
)
from flatness.cli.presenting import present
from flatness.cli.working import working
from flatness.decisions.gate.policy_file import read_policy
from flatness.errors import ProblemDetails, named
from flatness.reports import checks as reports
from flatness.schema.checks import Comparison
from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.schema.settings import Settings

EXIT_STATUS = {"passed": 0, "regressed": 1, "undecided": 3}


@with_options_of(Building, Decoding, Settings)
def check(
    model: Model,
    dataset: Dataset,
    baseline: Annotated[
        list[str] | None,
        Option(
            metavar="FILE_OR_NAME",
            help="Repeat it for several runs of one recipe. Without one, only limits are checked.",
        ),
    ] = None,
    policy: Annotated[
        Path | None, Option(metavar="FILE", help="A TOML file. Default: the nearest pyproject.toml.")
    ] = None,
    label: LabelPairs = None,
    junit: Annotated[Path | None, Option(metavar="FILE", help="Write a JUnit XML report.")] = None,
    markdown: Annotated[Path | None, Option(metavar="FILE", help="Write a Markdown report.")] = None,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Compare with a baseline. Exit status: 0 passed, 1 regressed, 2 error, 3 undecided."""
    labels = labels_of(label)
    writable(junit, markdown)

    def report(outcome: Comparison | ProblemDetails) -> None:
        for path, write in ((junit, reports.junit), (markdown, reports.markdown)):
            if path:
                path.write_text(write(outcome, labels), "utf-8")

    try:
        # The variable has one a line, as a path may hold spaces.
        runs = [*filter(None, baseline or os.environ.get("FLATNESS_BASELINE", "").splitlines())]
        arguments = {"baseline": runs, "policy": read_policy(policy)} | ({"labels": labels} if server else {})
        with working("check", server, Settings, options, device, plot, [model]) as work:
            comparison = work(model, dataset, **arguments)
    except Exception as error:
        report(named(error).problem)
        raise
    report(comparison)
    present(comparison, as_json=as_json, plot=plot)
    raise Exit(EXIT_STATUS[comparison.verdict])
