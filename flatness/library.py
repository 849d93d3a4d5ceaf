"""The four jobs as functions that need no server. docs/library.md has examples."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from flatness.decisions.fingerprint import fingerprint, retake_settings
from flatness.decisions.gate.comparison import compare, is_decisive
from flatness.decisions.gate.local import LocalBaselines, is_baseline_name, remembered
from flatness.decisions.gate.looks import Look, plan_looks
from flatness.decisions.studies.naming import labels_in, names_of
from flatness.decisions.studies.parts import plan_parts
from flatness.decisions.studies.summary import summarise
from flatness.engine.devices import Device
from flatness.engine.jobs.landscape import landscape_of_split
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.jobs.tracking import part_of
from flatness.engine.model.loading import Model
from flatness.errors import FlatnessError
from flatness.inputs.archives import file_sha256
from flatness.inputs.datasets.sources import Data, open_for, open_split, usual_epsilon_of
from flatness.schema.checks import Comparison, Policy
from flatness.schema.datasets import decoding_in, settings_in
from flatness.schema.keywords import LandscapeKeywords, MeasureKeywords, showing
from flatness.schema.leases import kind_of
from flatness.schema.results import Landscape, Measurement, OnProgress
from flatness.schema.settings import LandscapeSettings, Settings
from flatness.schema.studies import Labels, StudiedCheckpoint, StudyResult


@showing(Settings)
def measure(
    model: Model,
    data: Data,
    *,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> Measurement:
    """Robust loss and flatness of a checkpoint file or a live module, which is left as it was.

    `data` is a built-in name, a file, or a pair (images, labels). docs/measures.md explains the options.
    """
    return measure_split(model, *open_for(data, Settings, options), device=device, on_progress=on_progress)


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
    split, settings = open_for(data, LandscapeSettings, options)
    return landscape_of_split(model, split, settings, device=device, on_progress=on_progress)


@showing(Settings)
def check(
    model: Model,
    data: Data,
    *,
    baseline: Model | None = None,
    policy: Policy | Mapping[str, Any] | None = None,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> Comparison:
    """Whether `model` is worse than `baseline` (a file, a module, or a name), or beyond the policy's limits."""
    policy = Policy.parse(policy or {})
    if isinstance(baseline, str) and is_baseline_name(baseline):
        baseline = LocalBaselines().checkpoint(baseline)
    baseline_sha256 = file_sha256(Path(baseline)) if isinstance(baseline, str | os.PathLike) else None
    split, settings = open_for(data, Settings, options)

    def take(look: Look) -> tuple[Measurement, Measurement | None]:
        run, name = partial(measure_split, split=split, settings=look.settings), look.name
        candidate = run(model, device=device, on_progress=part_of(on_progress, name, 0, 1 + (baseline is not None)))
        if baseline is None:
            return candidate, None
        where, report = candidate.provenance, part_of(on_progress, f"{name}, baseline", 1, 2)
        work = partial(run, baseline, device=where.device.split()[0], on_progress=report)
        key = baseline_sha256 and fingerprint(
            baseline_sha256, where.sample_sha256, look.settings, kind_of(where.device)
        )
        try:
            return candidate, remembered(work, key) if key else work()
        except FlatnessError as error:
            raise error.about("The baseline") from error

    looks = partial(plan_looks, available=len(split), policy=policy, has_baseline=baseline is not None)
    for index in range(len(looks(settings))):
        pair = take(looks(settings)[index])
        if again := retake_settings(settings, *pair):
            settings, pair = again, take(looks(again)[index])
        comparison = compare(*pair, policy, looks(settings)[index])
        if is_decisive(comparison):
            break
    return comparison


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
        models = dict(zip(names_of([Path(model) for model in models]), models, strict=True))
    asked, decoding = settings_in(Settings, options), decoding_in(options)
    test = open_split(data, decoding)
    train = None if train_data is None else open_split(train_data, decoding.changed(split="train"))
    parts = plan_parts(asked, len(test), len(train) if train else None, usual_epsilon_of(data))
    entries, losses = [], {}
    for name, model in models.items():
        entries.append(StudiedCheckpoint(name=name, labels=labels_in(name) | (labels or {}).get(name, {})))
        try:
            for number, (part, settings) in enumerate(parts.items(), (len(entries) - 1) * len(parts)):
                report = part_of(on_progress, name, number, len(models) * len(parts))
                split = train if train and part == "train" else test
                measurement = measure_split(model, split, settings, device=device, on_progress=report)
                setattr(entries[-1], part, measurement.result)
                losses[name, part] = measurement.per_example.robust_loss
        except FlatnessError as error:
            entries[-1].error = error.problem
    return summarise(entries, "held_out" in parts, lambda name: losses[name, "test"])
