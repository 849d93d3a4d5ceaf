"""The commands for many checkpoints."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import flatness
from flatness.cli.display import print_json, show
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
from flatness.cli.working import working
from flatness.decisions.studies.naming import names_of, read_labels
from flatness.errors import FlatnessError
from flatness.reports import studies
from flatness.reports.studies import study_csv
from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.schema.settings import Settings


@with_options_of(Building, Decoding, Settings)
def study(
    models: Models,
    dataset: Dataset,
    train_dataset: Annotated[str | None, Option(metavar="NAME_OR_FILE", help="For the generalisation gap.")] = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help='JSON: {"checkpoint name": {"lr": 0.1}}.')] = None,
    csv: Annotated[Path | None, Option(metavar="FILE", help="Write a row per checkpoint.")] = None,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **options: Any,
) -> None:
    """Many checkpoints: the generalisation gap, where to stop early, and how flatness correlates."""
    writable(csv)
    by_name = read_labels(labels, names_of(models)) if labels else None
    with working("study", server, Settings, options, device, plot, []) as work:
        result = work(models, dataset, train_data=train_dataset, labels=by_name)
    errors = {entry.name: FlatnessError.from_problem(entry.error) for entry in result.checkpoints if entry.error}
    if len(errors) == len(result.checkpoints):
        raise next(error.about(name) for name, error in errors.items())
    if as_json:
        print_json(result)
    else:
        show(
            *studies.study_tables(result),
            *(f"{name}: {e}" for name, e in errors.items()),
            studies.study_sentence(result),
        )
    if csv:
        csv.write_text(study_csv(result), "utf-8", newline="")
    if plot:
        flatness.plot(result, plot)
