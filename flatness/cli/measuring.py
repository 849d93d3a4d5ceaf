"""The commands that measure one model by itself."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import flatness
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
    writable,
)
from flatness.cli.presenting import present
from flatness.cli.working import working
from flatness.decisions.several import with_one_epsilon
from flatness.decisions.studies.members import by_name
from flatness.locations import replacing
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
    # The first name gives the variable, which must not be that of a landscape's --points.
    points: Annotated[
        Path | None,
        Option(
            "--points-file",
            "--points",
            metavar="FILE",
            help="Write the adversarial images and the worst ν, as safetensors.",
        ),
    ] = None,
    **options: Any,
) -> None:
    """Robust loss, and average- and worst-case flatness."""
    writable(points)
    with working("measure", server, Settings, options, device, plot, [model]) as work:
        result = work(model, dataset, points_file=points) if server else work(model, dataset, keep_points=bool(points))
    figures = result.result if isinstance(result, Measurement) and not per_example else None
    present(result, as_json=as_json, plot=plot, in_json=figures)
    if points and not server:
        from flatness.inputs.points import save  # it brings NumPy, which most commands do without

        with replacing(points) as draft:
            draft.touch()
            usual = draft.stat().st_mode  # safetensors puts a private file in its place
            save(result, draft)
            draft.chmod(usual)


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
    present(
        landscapes, as_json=as_json, plot=plot, in_json=None if len(models) > 1 else next(iter(landscapes.values()))
    )
