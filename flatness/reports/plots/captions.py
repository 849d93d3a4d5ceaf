"""What a plot of one or more results says above its panels."""

from collections.abc import Iterator, Mapping
from typing import Any

from flatness.decisions.studies.runs import grouped
from flatness.reports.plots.text import shortened
from flatness.reports.wording import conditions, what_differs
from flatness.schema.results import Landscape, Result

MOST_NAMED = 3


def captions_of(results: Mapping[str, Result | Landscape]) -> Iterator[str]:
    names = shortened(results)
    alike = grouped(results, lambda name: conditions(results[name].settings))
    for text, own in alike.items():
        yield f"{_some([names[name] for name in own])}: {text}" if len(alike) > 1 else text
    if differing := what_differs([*results.values()]):
        yield f"These are not comparable: they differ in {differing}."
    if saturated := [names[name] for name, result in results.items() if result.saturated]:
        which = f" ({_some(saturated)})" if any(saturated) else ""
        yield f"Saturated{which}: at this ε, losses and flatness show only how large the logits are."


def _some(names: list[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)


def styles_of(results: Mapping[str, Result | Landscape]) -> dict[str, dict[str, Any]]:
    """Each result's colour and name, which are the same in every panel."""
    return {
        name: {"color": f"C{number}", "label": short and short + " (saturated)" * results[name].saturated}
        for number, (name, short) in enumerate(shortened(results).items())
    }
