"""A check as a series of steps. Each orders measurements, and they give the next step or the verdict.

The library takes the steps in a loop, and a server as its jobs end.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from flatness.decisions.fingerprint import retake_settings
from flatness.decisions.gate.comparison import SCALED, compare, verdict_of
from flatness.decisions.gate.looks import EARLY, Look, compared_figures, plan_looks
from flatness.decisions.saturation import pilot_of, saturated
from flatness.errors import FlatnessError
from flatness.schema.checks import BY_CLASS, Comparison, Finding, Policy
from flatness.schema.figures import FIGURES, figures_of
from flatness.schema.requests import Request
from flatness.schema.results import Measurement
from flatness.schema.settings import TEMPERATURES, ResolvedSettings

CANDIDATE = 0  # among the sides. The baseline's runs follow.
POOR_ACCURACY = ("chance_accuracy", "missing_normalization", "wrong_normalization", "channel_order", "label_order")
NOTABLE_RATIO = 1.01  # of two models' logits
SAME_PREDICTIONS = 0.98  # of the examples, which two models get right or wrong alike


class Step(Request):
    settings: ResolvedSettings  # of the first look. While they have `auto_epsilon`, the step is to find ε.
    look: int
    ratio: float | None = None  # if the candidate is also measured with its logits divided by this
    settled: list[Finding] = []
    doubt: str | None = None  # why a probe refused the candidate, which is measured all the same


class Order(NamedTuple):
    side: int
    settings: ResolvedSettings


@dataclass(frozen=True)
class Gate:
    policy: Policy
    available: int  # examples in the split
    runs: Sequence[str]  # the names of the baseline's

    def first(self, settings: ResolvedSettings) -> Step:
        if settings.auto_epsilon and not self.runs:
            raise FlatnessError(
                "invalid_request",
                "Without a baseline, `epsilon` must be a number: auto would give a weaker model a weaker attack, until "
                "it met the limits. `flatness measure --epsilon auto` on a model that you trust finds one.",
            )
        return Step(settings=settings, look=self.looks(settings)[0].number)

    def looks(self, settings: ResolvedSettings) -> list[Look]:
        return plan_looks(settings, self.available, self.policy, has_baseline=bool(self.runs))

    def name_of(self, step: Step) -> str:
        return "finding ε" if step.settings.auto_epsilon else self._look(step).name

    def orders(self, step: Step) -> list[Order]:
        runs = range(1, len(self.runs) + 1)
        if step.settings.auto_epsilon:  # on the baseline, so that no candidate can choose an easier one
            return [Order(side, pilot_of(step.settings)) for side in runs]
        settings = self._look(step).settings
        own = settings.changed(allow_chance=True) if step.doubt else settings
        tempered = [Order(CANDIDATE, own.changed(temperature=own.temperature * step.ratio))] if step.ratio else []
        return [Order(CANDIDATE, own), *(Order(side, settings) for side in runs), *tempered]

    def despite(self, step: Step, side: int, error: FlatnessError) -> Step:
        """The step after a failed order, if any. To fail on inputs that suit the baseline is to regress."""
        if side != CANDIDATE:
            raise error.about(self._called(side))
        if error.code not in POOR_ACCURACY or not self.runs or step.doubt:
            raise error
        return step.changed(doubt=error.detail)

    def after(self, step: Step, found: Sequence[Measurement]) -> Step | Comparison:
        """`found` is what `orders` gave, in that order."""
        if step.settings.auto_epsilon:
            epsilon = min(each.settings.epsilon for each in found)
            return step.changed(settings=step.settings.changed(epsilon=epsilon, auto_epsilon=False))
        if again := retake_settings(step.settings, found):
            return step.changed(settings=again)
        candidate, *runs = found[: 1 + len(self.runs)]
        following = step.changed(look=step.look + 1, ratio=None)
        blind = {side: run for side, run in enumerate(runs, 1) if run.saturated}
        if blind and self._needs_survivors(candidate):
            if step.look == EARLY:
                return following
            side = min(blind, key=lambda side: blind[side].usable_epsilon or 0)
            raise saturated(self._called(side), blind[side])
        tempered = found[-1] if step.ratio else None
        comparison = compare(candidate, runs, self.policy, self._look(step), step.settled, tempered)
        settled = [f for f in comparison.findings if f.against == "limit" and FIGURES[f.figure].depends_on_size]
        ends = self._ends(step, comparison, settled)
        is_curious = self.policy.ignore_temperature or (ends and _may_fail_on_scale(comparison, candidate, runs))
        if is_curious and not tempered and (ratio := self._ratio(candidate, runs)):
            return step.changed(ratio=ratio)
        if not ends:
            return following.changed(settled=settled)
        has_flatness = any(each.figure in figures_of("flatness") for each in comparison.findings)
        if candidate.saturated and has_flatness and comparison.verdict != "regressed":
            raise saturated("The model", candidate)
        return comparison.model_copy(update={"doubt": step.doubt})

    def _called(self, side: int) -> str:
        return f"The baseline's run {self.runs[side - 1]}" if self.runs[1:] else "The baseline"

    def _look(self, step: Step) -> Look:
        return next(look for look in self.looks(step.settings) if look.number == step.look)

    def _ends(self, step: Step, comparison: Comparison, settled: Sequence[Finding]) -> bool:
        """Whether no further look could change the verdict. The early one cannot pass, as it leaves figures out."""
        later = [look for look in self.looks(step.settings) if look.number > step.look]
        if comparison.verdict == "regressed" or not later:
            return True
        open_figures = [
            each.figure for each in comparison.findings if each.verdict == "undecided" and each not in settled
        ]
        if later[0].settings.examples == comparison.examples:  # it adds only draws
            open_figures = [name for name in open_figures if name in FIGURES and FIGURES[name].has_draws]
        return step.look != EARLY and not open_figures

    def _needs_survivors(self, candidate: Measurement) -> bool:
        return any(BY_CLASS.get(f, f) != "clean_error" for f in compared_figures(candidate.settings, self.policy))

    def _ratio(self, candidate: Measurement, runs: Sequence[Measurement]) -> float | None:
        """Of the two sides' logits, if it is notable and some test would see it."""
        ours, *theirs = (each.evidence.logit_gap or 0 for each in (candidate, *runs))
        if not (theirs and ours and all(theirs) and {*SCALED} & {*compared_figures(candidate.settings, self.policy)}):
            return None
        ratio = float(f"{ours / np.mean(theirs):.5g}")
        is_possible = TEMPERATURES[0] <= ratio * candidate.settings.temperature <= TEMPERATURES[1]
        return ratio if is_possible and abs(math.log(ratio)) > math.log(NOTABLE_RATIO) else None


def _may_fail_on_scale(comparison: Comparison, candidate: Measurement, runs: Sequence[Measurement]) -> bool:
    """No error regressed, but a loss or a flatness did, or is undecided between models that predict alike."""
    changes = [each for each in comparison.findings if each.against == "baseline"]
    scaled, errors = (verdict_of([each for each in changes if (each.figure in SCALED) == it]) for it in (True, False))
    agreements = (
        np.isclose(candidate.per_example.clean_error, run.per_example.clean_error, atol=0.5).mean() for run in runs
    )
    is_in_doubt = scaled == "undecided" and max(agreements) >= SAME_PREDICTIONS
    return errors != "regressed" and (scaled == "regressed" or is_in_doubt)
