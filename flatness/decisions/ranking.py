"""Unrelated models side by side, from their measurements on the same examples."""

from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from math import inf

import numpy as np

from flatness.decisions.fingerprint import differences
from flatness.errors import FlatnessError, ProblemDetails
from flatness.schema.figures import FIGURES, Estimate
from flatness.schema.rankings import INCIDENTAL, OWN, PAIRED, Difference, RankedModel, Ranking
from flatness.schema.results import Measurement, Result
from flatness.statistics import Mean, paired_share

MOST_PAIRED = 12
CLEAN = ("clean_error", "clean_loss")  # the figures that saturation leaves alone


def rank(outcomes: Mapping[str, Measurement | ProblemDetails], *, may_be_resized: bool = False) -> Ranking:
    """The lowest robust error comes first. If `may_be_resized`, the examples need not have the same pixels."""
    found = {name: each for name, each in outcomes.items() if isinstance(each, Measurement)}
    is_resized = may_be_resized and _share_examples([*found.values()])
    require_comparable(found, but=(*OWN, *INCIDENTAL, *["the sample"] * is_resized))
    values = {
        figure: {name: own.value for name, each in found.items() if (own := _ranked(each, figure))}
        for figure in FIGURES
    }
    order = sorted(found, key=lambda name: [values[f].get(name, inf) for f in ("robust_error", "robust_loss", *CLEAN)])
    models = []
    for name in order:
        ranks = {f: 1 + sum(v < own[name] for v in own.values()) for f, own in values.items() if name in own}
        models.append(RankedModel(name=name, rank=ranks.get("robust_error"), ranks=ranks, result=found[name].result))
    models += [RankedModel(name=name, error=e) for name, e in outcomes.items() if isinstance(e, ProblemDetails)]
    paired = [
        Difference(model=model, minus=minus, **{f: _difference(found[model], found[minus], f) for f in PAIRED})
        for minus, model in pairs_of(order)
    ]
    return Ranking(models=models, differences=paired)


def pairs_of(names: Sequence[str]) -> list[tuple[str, str]]:
    """Every pair, in order. Of many, only the first with each other one."""
    return [*combinations(names, 2)] if len(names) <= MOST_PAIRED else [(names[0], name) for name in names[1:]]


def require_comparable(results: Mapping[str, Result], but: Collection[str] = ()) -> None:
    # The engine chooses the search's precision by model, and reports every loss in float32.
    allowed, names = {*but, "the search's precision"}, [*results]
    for name in names[1:]:
        pair = [results[names[0]], results[name]]
        if differing := [_shown(each, pair) for each in differences(pair) if each not in allowed]:
            raise FlatnessError(
                "invalid_request",
                f"{names[0]} and {name} were not measured alike. They differ in {', '.join(differing)}. "
                "Measure all with the same data and options.",
            )


def _shown(condition: str, pair: Sequence[Result]) -> str:
    if not hasattr(pair[0].settings, condition):
        return condition
    return f"`{condition}` ({' and '.join(str(getattr(each.settings, condition))[:60] for each in pair)})"


def _ranked(result: Result, figure: str) -> Estimate | None:
    return None if result.saturated and figure not in CLEAN else getattr(result, figure)


def _column(measurement: Measurement, name: str) -> list[float]:
    """In the order of the split. A sample's own order depends on its pixels."""
    columns = measurement.per_example
    return [value for _, value in sorted(zip(columns.index, getattr(columns, name), strict=True))]


def _share_examples(measurements: Sequence[Measurement]) -> bool:
    """Models may number the classes differently, so it is enough that the same examples share a class."""
    return len({(*_column(each, "index"), *_by_appearance(_column(each, "label"))) for each in measurements}) == 1


def _by_appearance(labels: Sequence[float]) -> list[int]:
    numbers: dict[float, int] = {}
    return [numbers.setdefault(label, len(numbers)) for label in labels]


def _difference(ours: Measurement, theirs: Measurement, figure: str) -> Estimate | None:
    if not (_ranked(ours, figure) and _ranked(theirs, figure)):
        return None
    first, second = _column(ours, figure), _column(theirs, figure)
    is_share = FIGURES[figure].kind == "error"
    return paired_share(first, second) if is_share else Mean.of(np.subtract(first, second)).estimate()
