"""The gate, on this machine."""

import os
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from functools import partial
from typing import Any, Unpack

from flatness.decisions.fingerprint import fingerprint
from flatness.decisions.gate.local import LocalBaselines, is_baseline_name, remembered
from flatness.decisions.gate.runs import awaits_epsilon, listed, run_of, sides_of, with_kept_threat
from flatness.decisions.gate.steps import CANDIDATE, Gate, Step
from flatness.engine.devices import Device, chosen_device
from flatness.engine.jobs.measurement import measure_split
from flatness.engine.jobs.metering import part_of
from flatness.engine.model.loading import Model, sha256_of
from flatness.errors import FlatnessError, concerning
from flatness.inputs.datasets.sources import open_split, usual_epsilon_of
from flatness.inputs.datasets.split import Split
from flatness.schema.checks import Comparison, Policy, Run
from flatness.schema.datasets import Data, decoding_in, settings_in
from flatness.schema.keywords import MeasureKeywords, showing
from flatness.schema.leases import kind_of
from flatness.schema.results import Measurement, OnProgress
from flatness.schema.service import Baseline
from flatness.schema.settings import ResolvedSettings, Settings
from flatness.subjects import Subjects, name_of, names_among


@showing(Settings)
def check(
    model: Model,
    data: Data,
    *,
    baseline: Model | Sequence[Model] | None = None,
    policy: Policy | Mapping[str, Any] | None = None,
    device: Device = None,
    on_progress: OnProgress | None = None,
    **options: Unpack[MeasureKeywords],
) -> Comparison:
    """Whether `model` is worse than `baseline`, or beyond the policy's limits.

    `baseline` is a file, a module or a name, or a list of them that are runs of one recipe.
    """
    policy, stored = Policy.parse(policy or {}), LocalBaselines()
    named = [stored.get(each) for each in listed(baseline) if is_baseline_name(each)]
    unnamed = [each for each in listed(baseline) if not is_baseline_name(each)]
    subjects = Subjects([model, *unnamed], options)
    asked = settings_in(Settings, subjects.options)
    split = open_split(data, decoding_in(subjects.options), asked.normalize)
    candidate = _Side(subjects.loadable(model), name_of(model))
    with concerning("The baseline"):
        runs = [_Side(subjects.loadable(each), name) for each, name in zip(unnamed, names_among(unnamed), strict=True)]
        given: list[Run | Baseline] = [*named, *(side.run for side in runs)]
        runs += [_Side(stored.file_of(run), run.name or "") for each in named for run in each.runs]
    sides, by_hash = sides_of(given), {side.run.checkpoint: side for side in runs}
    runs = [by_hash[run.checkpoint] for run in sides["baseline_runs"]]
    gate, measured = Gate(policy, len(split), [run.name for run in sides["baseline_runs"]]), [candidate, *runs]

    def after(step: Step) -> Step | Comparison:
        orders, found = gate.orders(step), []
        part = split.part(orders[0].settings).read()
        for number, (side, settings) in enumerate(orders):
            name = gate.name_of(step) + ("" if side == CANDIDATE else f", {measured[side].run.name}")
            try:
                found.append(
                    measured[side].measured(part, settings, device, part_of(on_progress, name, number, len(orders)))
                )
            except FlatnessError as error:
                return gate.despite(step, side, error)
        return gate.after(step, found)

    asked = with_kept_threat(asked, given, has_norm="norm" in asked.model_fields_set)
    outcome: Step | Comparison = gate.first(asked.resolved(len(split), usual_epsilon_of(data)))
    while isinstance(outcome, Step):
        outcome = after(outcome)
    used = outcome.candidate.settings
    for each in named if asked.auto_epsilon else ():
        if awaits_epsilon(stored.get(each.name), sides["baseline_runs"], used.norm):
            stored.add(each.model_copy(update={"epsilon": used.epsilon, "created": datetime.now(UTC)}))
    return outcome.model_copy(update=sides | {"checkpoint_name": candidate.run.name})


class _Side:
    """A model that is measured once for each order, and a file once for all checks on this machine."""

    def __init__(self, model: Model, name: str) -> None:
        self._model, self._is_a_file = model, isinstance(model, str | os.PathLike)
        self._found: dict[ResolvedSettings, Measurement] = {}
        self.run = run_of(sha256_of(model), name)

    def measured(
        self, split: Split, settings: ResolvedSettings, device: Device, on_progress: OnProgress | None
    ) -> Measurement:
        if settings not in self._found:
            work = partial(
                measure_split, self._model, split=split, settings=settings, device=device, on_progress=on_progress
            )
            kind = kind_of(str(chosen_device(device)[0]))
            key = self._is_a_file and fingerprint(self.run.checkpoint, split.sha256, settings, kind)
            self._found[settings] = remembered(work, key) if key else work()
        return self._found[settings]
