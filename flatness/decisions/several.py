"""Several models under one set of options, whether the library measures them or a server."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from flatness.decisions.saturation import pilot_of
from flatness.decisions.studies.members import by_name, total_failure
from flatness.errors import FlatnessError, ProblemDetails, nearest
from flatness.schema.datasets import Data
from flatness.schema.rankings import OWN, Ranking
from flatness.schema.results import Measurement, OnProgress, Progress
from flatness.schema.settings import LandscapeSettings, Options, Settings

Measure = Callable[..., Any]  # as `flatness.measure`, with its device chosen
Keywords = Mapping[str, Any]

ABOUT_THE_SERVER = (401, 403, 503)  # so every other model would fail too


def compared(
    measure: Measure,
    models: Sequence[Any] | Mapping[str, Any],
    data: Data,
    own: Mapping[str, Keywords] | None,
    options: Keywords,
    on_progress: OnProgress | None,
) -> Ranking:
    """`measure` must give per-example values."""
    from flatness.decisions.ranking import rank  # it brings NumPy, which most commands do without

    models, data = by_name(models), rereadable(data)
    own = _own_options(models, own or {})
    options = with_one_epsilon(measure, models, data, options, on_progress, own)
    outcomes: dict[str, Measurement | ProblemDetails] = dict(_each(measure, models, data, options, own, on_progress))
    if error := total_failure((name, e if isinstance(e, ProblemDetails) else None) for name, e in outcomes.items()):
        raise error
    return rank(outcomes, may_be_resized=True)


def with_one_epsilon(
    measure: Measure,
    models: Mapping[str, Any],
    data: Data,
    options: Keywords,
    on_progress: OnProgress | None = None,
    own: Mapping[str, Keywords] | None = None,
) -> dict[str, Any]:
    """`options`, with an `auto` ε replaced by the smallest that the models' pilots find."""
    threat = {name: options[name] for name in ("norm", "epsilon", "auto_epsilon") if options.get(name) is not None}
    if not (asked := Options.parse(threat)).auto_epsilon:
        return dict(options)
    of_one_kind = {*Settings.model_fields, *LandscapeSettings.model_fields} - {*Options.model_fields}
    pilot = {name: value for name, value in options.items() if name not in of_one_kind}
    pilot |= pilot_of(Settings()).model_dump(exclude_defaults=True)
    # Pilots are brief, so the work's progress starts after them.
    report = on_progress and (lambda at: on_progress(at.model_copy(update={"fraction": 0, "seconds_left": None})))
    pilots = _each(measure, models, data, pilot, own or {}, report)
    found = [each.settings.epsilon for _, each in pilots if not isinstance(each, ProblemDetails)]
    return {**options, "epsilon": min(found, default=asked.epsilon), "auto_epsilon": False}


class _Replay:
    """What an iterator gave. A list would be taken for a dataset, whose items are never batches."""

    def __init__(self, items: Iterator[Any]) -> None:
        self._items = [*items]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


def rereadable(data: Data) -> Data:
    return _Replay(data) if isinstance(data, Iterator) else data


def _each(
    measure: Measure,
    models: Mapping[str, Any],
    data: Data,
    options: Keywords,
    own: Mapping[str, Keywords],
    on_progress: OnProgress | None,
) -> Iterator[tuple[str, Any]]:
    """Each model's result, or its error."""
    for number, (name, model) in enumerate(models.items()):
        report = on_progress and partial(_report, on_progress, name, number, len(models))
        try:
            yield name, measure(model, data, on_progress=report, **{**options, **own.get(name, {})})
        except FlatnessError as error:
            if error.status in ABOUT_THE_SERVER:
                raise
            yield name, error.problem


def _report(on_progress: OnProgress, name: str, number: int, count: int, progress: Progress) -> None:
    on_progress(progress.as_part(name, number, count))


def _own_options(models: Mapping[str, Any], own: Mapping[str, Keywords]) -> dict[str, Keywords]:
    """By name. The user may also give a model as it was typed."""
    names = {os.fspath(model): name for name, model in models.items() if isinstance(model, str | os.PathLike)}
    names |= {name: name for name in models}
    named: dict[str, Keywords] = {}
    for model, options in own.items():
        if (name := names.get(os.fspath(model))) is None:
            raise FlatnessError(
                "invalid_request", f"`own` names '{model}', which is no model. {nearest(str(model), names)}"
            )
        for option in options.keys() - OWN:
            raise FlatnessError(
                "invalid_request", f"A model cannot have its own `{option}`. It may have: {', '.join(OWN)}."
            )
        named[name] = {**named.get(name, {}), **options}
    return named
