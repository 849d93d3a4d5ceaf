"""What a plot of one or more results says above its panels."""

from collections.abc import Iterator, Mapping
from typing import Any

from flatness.decisions.fingerprint import differences
from flatness.decisions.studies.runs import grouped
from flatness.reports.plots.text import shortened
from flatness.reports.wording import conditions
from flatness.schema.rankings import OWN
from flatness.schema.results import Landscape, Result

# These say how one model is fed, or which figures are taken, and not what a figure means.
HARMLESS = (
    *OWN,
    *("measures", "epsilons", "average_radii", "worst_radii", "points", "surface", "auto_epsilon"),
    "the search's precision",
)
WORDS = {"epsilon": "ε", "average_radius": "average-case radius", "worst_radius": "worst-case radius"}
MOST_NAMED = 3


def what_differs(results: list[Any], *ignored: str) -> str:
    names = [name for name in differences(results) if name not in (*HARMLESS, *ignored)]
    return ", ".join(WORDS.get(name, name.replace("_", " ")) for name in names)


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
