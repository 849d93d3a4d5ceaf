"""A check: is a checkpoint worse than its baseline, or beyond a limit? docs/gate.md has the rules."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from flatness.schema.figures import CHECKED, FIGURES, Figures, with_fields
from flatness.schema.leases import Sha256
from flatness.schema.requests import Request, explained, one_of
from flatness.schema.results import Example, Result
from flatness.schema.settings import AUTO
from flatness.schema.shown import Shown
from flatness.schema.studies import Labels, Name

Verdict = Literal["passed", "regressed", "undecided"]
BY_CLASS = {"class_clean_error": "clean_error", "class_robust_error": "robust_error"}  # and the figure that each splits
MOST_RUNS = 20

Amount = Annotated[float, Field(ge=0, le=1e6, strict=True)]
Share = Annotated[float, Field(ge=0, lt=1, strict=True)]
Tolerance = Annotated[
    Amount | Annotated[str, Field(pattern=r"^([0-9]{1,4}(\.[0-9]{1,6})? ?%|off|auto)$")],
    explained(
        'a number in the figure\'s unit (without quotes), a percentage of the baseline\'s value ("5%"), "auto" or "off"'
    ),
]


@with_fields(dict.fromkeys((*CHECKED, *BY_CLASS), (Tolerance, AUTO)))
class Tolerances(Request):
    """By how much each figure may be worse than the baseline's. For a class, a percentage is of its recall."""

    @model_validator(mode="after")
    def _errors_are_shares(self) -> Self:
        for name, value in self:
            if FIGURES[BY_CLASS.get(name, name)].kind == "error" and not isinstance(value, str) and value >= 1:
                raise ValueError(
                    f"`{name}` is a share, so {value:g} would allow anything: did you mean {value / 100:g}?"
                )
        return self


@with_fields({name: (Share | None if FIGURES[name].kind == "error" else Amount | None, None) for name in CHECKED})
class Limits(Request):
    """The highest value that each figure may have, whatever the baseline's."""


class Policy(Request):
    tolerances: Tolerances = Tolerances()
    limits: Limits = Limits()
    confidence: float = Field(0.95, ge=0.5, le=0.9999, description="That no part of the check raises a false alarm.")
    looks: int = Field(3, ge=1, le=6, description="How often to measure. Each look doubles the examples, or the draws.")
    ignore_temperature: bool = Field(False, description="Compare losses and flatness with the logits at one scale.")


class Finding(Figures):
    """One test. `value` is the paired difference from the baseline, or for a limit the figure itself."""

    figure: Annotated[str, one_of([*CHECKED, *BY_CLASS])]
    label: int | None = Field(None, description="The class, for a figure that is about one.")
    class_name: str | None = None
    against: Literal["baseline", "limit"]
    baseline: float | None = Field(None, description="The mean over its runs.")
    spread: float | None = Field(
        None, description="The standard deviation over the baseline's runs, if it has several."
    )
    runs_disagree: bool = Field(False, description="Their spread is too wide to be allowed in full.")
    candidate: float
    value: float
    low: float
    high: float
    standard_error: float
    allowed: float = Field(description="The limit, or the tolerance as the spread widens it, in the figure's unit.")
    verdict: Verdict


class Worsened(Example):
    """An example whose robust loss rose."""

    baseline_loss: float
    candidate_loss: float
    newly_fooled: bool


class Temperature(Figures):
    """The candidate's logits are `ratio` times the baseline's. `findings` are what is left without that."""

    ratio: float
    findings: list[Finding]
    explains: bool = Field(description="Whether what failed is mostly gone at the baseline's scale, and allowed.")


class Run(Request):
    """One of a baseline's checkpoints."""

    checkpoint: Sha256
    name: Name | None = Field(None, description="Default: the upload's.")


class Sides(Figures):
    """What a check compares, by the names that they had then."""

    checkpoint_name: str | None = None
    baseline_name: str | None = None
    baseline_runs: list[Run] = []
    baseline_labels: Labels = {}


class Comparison(Sides, Shown):
    """A check's result. Intervals are widened for the number of tests and of looks."""

    verdict: Verdict
    findings: list[Finding]
    worsened: list[Worsened]
    examples: int
    looks: int = Field(description="How many were taken. The early look counts only where it was the only one.")
    ended_early: bool = Field(
        False, description="A regression was plain on a small part of the sample, so flatness was not measured."
    )
    doubt: str | None = Field(None, description="What a probe found wrong with the candidate's accuracy.")
    temperature: Temperature | None = Field(None, description="Only where the logits' scale was looked into.")
    policy: Policy
    candidate: Result
    baseline: Result | None = Field(description="Of its first run.")
    url: str | None = Field(None, description="Its page, on a server.")
