"""One model by itself."""

from typing import Unpack

from flatness.engine.devices import Device
from flatness.engine.jobs.landscape import landscape_of_split
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.model.loading import Model
from flatness.inputs.datasets.sources import open_for
from flatness.schema.datasets import Data
from flatness.schema.keywords import LandscapeKeywords, MeasureKeywords, showing
from flatness.schema.results import Landscape, Measurement, OnProgress
from flatness.schema.settings import LandscapeSettings, Settings
from flatness.subjects import Subjects


@showing(Settings)
def measure(
    model: Model,
    data: Data,
    *,
    keep_points: bool = False,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> Measurement:
    """Robust loss and flatness of a file, a hub's model or a live module, which is left as it was.

    `data` is a built-in name, a file, a folder, a pair (images, labels), a dataset or a loader. docs/inputs.md has the
    forms of both, and docs/measures.md explains the options. With `keep_points` the result has the adversarial images
    as `points`, and the worst ν as `worst_shift`.
    """
    subjects = Subjects([model], options)
    split, settings = open_for(data, Settings, subjects.options)
    split = split.part(settings).read()  # and a large folder's listing is let go
    return measure_split(
        subjects.loadable(model), split, settings, keep_points=keep_points, device=device, on_progress=on_progress
    )


@showing(LandscapeSettings)
def landscape(
    model: Model,
    data: Data,
    *,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[LandscapeKeywords],
) -> Landscape:
    """The loss along a direction through the weights. docs/analyses.md explains the options."""
    subjects = Subjects([model], options)
    split, settings = open_for(data, LandscapeSettings, subjects.options)
    return landscape_of_split(subjects.loadable(model), split, settings, device=device, on_progress=on_progress)
