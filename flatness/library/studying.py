"""Many checkpoints, measured alike."""

import os
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Unpack

from flatness.decisions.studies.naming import labels_in, names_of
from flatness.decisions.studies.parts import Part, contenders, plan_parts
from flatness.decisions.studies.summary import summarise
from flatness.engine.devices import Device
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.jobs.tracking import part_of
from flatness.engine.model.loading import Model
from flatness.errors import FlatnessError
from flatness.inputs.datasets.sources import open_split, usual_epsilon_of
from flatness.schema.datasets import Data, decoding_in, settings_in
from flatness.schema.keywords import MeasureKeywords, showing
from flatness.schema.results import OnProgress
from flatness.schema.settings import Settings
from flatness.schema.studies import Labels, StudiedCheckpoint, StudyResult
from flatness.subjects import Subjects


@showing(Settings)
def study(
    models: Sequence[str | os.PathLike[str]] | Mapping[str, Model],
    data: Data,
    *,
    train_data: Data | None = None,
    labels: Mapping[str, Labels] | None = None,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> StudyResult:
    """Measure many checkpoints alike. `labels`, by name, add to those in the names, such as `epoch-035`."""
    if not isinstance(models, Mapping):
        models = dict(zip(names_of(models), models, strict=True))
    subjects = Subjects(models.values(), options)
    asked, decoding = settings_in(Settings, subjects.options), decoding_in(subjects.options)
    test = open_split(data, decoding, asked.normalize)
    train = None if train_data is None else open_split(train_data, decoding.changed(split="train"), asked.normalize)
    parts = plan_parts(asked, len(test), len(train) if train else None, usual_epsilon_of(data))
    splits = {part: (train if train and part == "train" else test).part(own).read() for part, own in parts.items()}
    entries = {
        name: StudiedCheckpoint(name=name, labels=labels_in(name) | (labels or {}).get(name, {})) for name in models
    }
    losses: dict[str, list[float]] = {}  # on test examples, of the checkpoints that have not failed
    steps = len(models) * len(parts)

    def take(name: str, part: Part, step: int) -> None:
        report = part_of(on_progress, name, step, steps)
        try:
            measurement = measure_split(
                subjects.loadable(models[name]), splits[part], parts[part], device=device, on_progress=report
            )
        except FlatnessError as error:
            entries[name].error = error.problem
            losses.pop(name, None)
        else:
            setattr(entries[name], part, measurement.result)
            if part == "test":
                losses[name] = measurement.per_example.robust_loss

    for step, (name, part) in enumerate(product(models, [part for part in parts if part != "held_out"])):
        if not entries[name].error:
            take(name, part, step)
    # A contender that fails may leave room for others.
    while "held_out" in parts and (due := [name for name in contenders(losses) if not entries[name].held_out]):
        for step, name in enumerate(due, steps - len(due)):
            take(name, "held_out", step)
    return summarise([*entries.values()], losses.__getitem__)
