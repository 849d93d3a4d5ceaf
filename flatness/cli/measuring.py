"""The commands that measure one model by itself."""

from contextlib import nullcontext
from functools import partial
from typing import Annotated, Any

from typer import Option

import flatness
from flatness.cli.display import print_json, show
from flatness.cli.options import (
    AsJson,
    Dataset,
    Device,
    Model,
    Models,
    Plot,
    WorkServer,
    given,
    with_options_of,
)
from flatness.cli.working import working
from flatness.decisions.several import with_one_epsilon
from flatness.decisions.studies.members import by_name
from flatness.reports.showing import in_full
from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.schema.results import Measurement
from flatness.schema.settings import LandscapeSettings, Settings


@with_options_of(Building, Decoding, Settings)
def measure(
    model: Model,
    dataset: Dataset,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    per_example: Annotated[
        bool, Option("--per-example", help="With --json and no server, add each example's values.")
    ] = False,
    **options: Any,
) -> None:
    """Robust loss, and average- and worst-case flatness."""
    with working("measure", server, Settings, options, device, plot, [model]) as work:
        result = work(model, dataset)
    if as_json:
        print_json(result.result if isinstance(result, Measurement) and not per_example else result)
    else:
        show(*in_full(result))
    if plot:
        flatness.plot(result, plot)


@with_options_of(Building, Decoding, LandscapeSettings)
def landscape(
    models: Models,
    dataset: Dataset,
    server: WorkServer = None,
    device: Device = None,
    as_json: AsJson = False,
    plot: Plot = None,
    **options: Any,
) -> None:
    """The loss along a direction through the weights. Several checkpoints share one plot."""
    named = by_name(models)
    with working("landscape", server, LandscapeSettings, options, device, plot, models) as work:
        chosen = given(options)
        if len(named) > 1:
            with flatness.Client(server) if server else nullcontext(flatness) as doer:
                pilot = partial(doer.measure, device=device)
                chosen = with_one_epsilon(pilot, named, dataset, chosen, work.keywords["on_progress"])
        landscapes = {name: work(model, dataset, **chosen) for name, model in named.items()}
    if as_json:
        print_json(landscapes if len(models) > 1 else next(iter(landscapes.values())))
    else:
        for name, each in landscapes.items():
            show(name, *in_full(each))
    if plot:
        flatness.plot(landscapes, plot)
