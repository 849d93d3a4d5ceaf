"""Many models, measured alike."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import product
from typing import Any, Unpack

from flatness.decisions.several import compared, rereadable, with_one_epsilon
from flatness.decisions.studies.members import (
    Measured,
    as_checkpoint,
    by_name,
    measured_entries,
    no_data,
    total_failure,
)
from flatness.decisions.studies.naming import labels_for
from flatness.decisions.studies.parts import Part, plan_parts
from flatness.decisions.studies.summary import due_for_held_out, summarise
from flatness.engine.devices import Device
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.jobs.metering import part_of
from flatness.engine.model.loading import Model
from flatness.errors import FlatnessError
from flatness.inputs.datasets.sources import open_split, usual_epsilon_of
from flatness.inputs.datasets.split import Split
from flatness.library.measuring import measure
from flatness.schema.datasets import Data, decoding_in, settings_in
from flatness.schema.keywords import MeasureKeywords, showing
from flatness.schema.rankings import Ranking
from flatness.schema.results import OnProgress
from flatness.schema.settings import ResolvedSettings, Settings
from flatness.schema.studies import StudiedCheckpoint, StudyResult
from flatness.subjects import Subjects


@showing(Settings)
def compare(
    models: Sequence[str | os.PathLike[str]] | Mapping[str, Model],
    data: Data,
    *,
    own: Mapping[str, Mapping[str, Any]] | None = None,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> Ranking:
    """Rank unrelated models on the same examples. `own` has, by name, options such as one model's `normalize`."""
    return compared(partial(measure, device=device), models, data, own, options, on_progress)


@showing(Settings)
def study(
    models: Sequence[str | os.PathLike[str]] | Mapping[str, Model | Measured],
    data: Data | None = None,
    *,
    train_data: Data | None = None,
    labels: Mapping[str, Mapping[str, Any]] | None = None,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> StudyResult:
    """Measure many checkpoints alike, or take results or tracked runs. `labels`, by name, add to those in the names."""
    members = by_name(models)
    labelled = labels_for(labels, [*members])
    if given := measured_entries(members, labelled, {"train_data": train_data, **options}):
        return summarise([*map(as_checkpoint, given)], {entry.name: entry.robust_losses for entry in given}.get)
    if data is None:
        raise no_data()
    data = rereadable(data)
    chosen = with_one_epsilon(partial(measure, device=device), members, data, options, on_progress)
    subjects = Subjects(members.values(), chosen)
    parts, splits = read_parts(data, train_data, subjects.options)
    entries = {name: StudiedCheckpoint(name=name, labels=labelled[name]) for name in members}
    losses: dict[str, list[float]] = {}  # on test examples
    steps = len(members) * len(parts)

    def take(name: str, part: Part, step: int) -> None:
        report = part_of(on_progress, name, step, steps)
        try:
            measurement = measure_split(
                subjects.loadable(members[name]), splits[part], parts[part], device=device, on_progress=report
            )
        except FlatnessError as error:
            entries[name].error = error.problem
        else:
            setattr(entries[name], part, measurement.result)
            if part == "test":
                losses[name] = measurement.per_example.robust_loss

    for step, (name, part) in enumerate(product(members, [part for part in parts if part != "held_out"])):
        if not entries[name].error:
            take(name, part, step)
    # A contender that fails may leave room for others.
    while "held_out" in parts and (due := due_for_held_out([*entries.values()], losses.get)):
        for step, name in enumerate(due, steps - len(due)):
            take(name, "held_out", step)
    if failure := total_failure((name, entry.error) for name, entry in entries.items()):
        raise failure
    return summarise([*entries.values()], losses.get)


def read_parts(
    data: Data, train_data: Data | None, options: Mapping[str, Any]
) -> tuple[dict[Part, ResolvedSettings], dict[Part, Split]]:
    """What a study measures of each checkpoint, and the examples for that, in memory."""
    asked, decoding = settings_in(Settings, options), decoding_in(options)
    test = open_split(data, decoding, asked.normalize)
    train = None if train_data is None else open_split(train_data, decoding.changed(split="train"), asked.normalize)
    parts = plan_parts(asked, len(test), len(train) if train else None, usual_epsilon_of(data))
    tested = {part: own for part, own in parts.items() if part != "train"}
    splits: dict[Part, Split] = dict.fromkeys(tested, test.part(*tested.values()).read())
    if train:
        splits["train"] = train.part(parts["train"]).read()
    return parts, splits
