"""The commands for many checkpoints."""

import re
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from flatness.cli.options import (
    AsJson,
    Dataset,
    Device,
    Models,
    Plot,
    WorkServer,
    with_options_of,
    writable,
)
from flatness.cli.presenting import present
from flatness.cli.working import working
from flatness.decisions.studies.naming import names_of, read_labels
from flatness.errors import FlatnessError
from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.schema.settings import Settings

Latex = Annotated[Path | None, Option(metavar="FILE", help="Write the main table for LaTeX, with booktabs.")]


@with_options_of(Building, Decoding, Settings)
def study(
    models: Models,
    dataset: Annotated[str | None, Option(metavar="NAME_OR_FILE", help="As for measure. Results need none.")] = None,
    train_dataset: Annotated[str | None, Option(metavar="NAME_OR_FILE", help="For the generalisation gap.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help='JSON: {"checkpoint name": {"lr": 0.1}}.')] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row per checkpoint.")] = None,
    latex: Latex = None,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Runs and their checkpoints, or files of `measure --json`: where to stop early, and which method is better."""
    writable(csv, latex)
    by_name = read_labels(labels, names_of(models)) if labels else None
    with working("study", server, Settings, options, device, plot, []) as work:
        result = work(models, dataset, train_data=train_dataset, labels=by_name)
    present(result, as_json=as_json, plot=plot, csv=csv, latex=latex)


@with_options_of(Building, Decoding, Settings)
def compare(
    models: Models,
    dataset: Dataset,
    own: Annotated[
        list[str] | None,
        Option(metavar="MODEL:OPTION=VALUE", help="For one model, as in a.pt:normalize=cifar10. Repeatable."),
    ] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row per model.")] = None,
    latex: Latex = None,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Unrelated models on the same examples: ranked, with paired differences."""
    writable(csv, latex)
    by_model = _own_options(own or [])
    with working("compare", server, Settings, options, device, plot, []) as work:
        ranking = work(models, dataset, own=by_model)
    present(ranking, as_json=as_json, plot=plot, csv=csv, latex=latex)


def _own_options(texts: list[str]) -> dict[str, dict[str, str]]:
    own: dict[str, dict[str, str]] = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+?):([a-z_-]+)=(.+)", text)):
            raise FlatnessError(
                "invalid_request", f"--own {text[:100]!r} must be MODEL:OPTION=VALUE, as in a.pt:normalize=cifar10."
            )
        own.setdefault(match[1], {})[match[2].replace("-", "_")] = match[3]
    return own
