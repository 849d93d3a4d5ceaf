"""What a check measures at each look, and how much of its false-alarm rate each look may spend."""

from typing import NamedTuple

from flatness.errors import FlatnessError
from flatness.presets import sweeps_of
from flatness.schema.checks import BY_CLASS, Policy
from flatness.schema.figures import CHECKED, FIGURES, MEASURES
from flatness.schema.settings import MOST_EXAMPLES, ResolvedSettings, Settings

EARLY = 0  # the number of the cheap look before the first, which can end a check only as regressed
EARLY_SHARE = 0.04  # of the false-alarm rate
FEWEST_EARLY = 64  # examples


class Look(NamedTuple):
    number: int  # from 1, or EARLY
    settings: ResolvedSettings
    error_rate: float

    @property
    def name(self) -> str:
        return "early look" if self.number == EARLY else f"look {self.number}"


def plan_looks(settings: ResolvedSettings, available: int, policy: Policy, *, has_baseline: bool) -> list[Look]:
    """`settings` are the first look's. Later ones double the examples or, without any, the draws."""
    _require_tests(settings, policy, has_baseline)
    plans, most = [settings], min(available, MOST_EXAMPLES)
    while len(plans) < policy.looks:
        last = plans[-1]
        if last.examples < most:
            plans.append(last.changed(examples=min(2 * last.examples, most)))
        elif any(FIGURES[figure].has_draws for figure in measured_figures(settings)):
            sweeps = sweeps_of(last)
            plans.append(last.changed(sweeps=min(4 * sweeps, 1000)))
        else:
            break
    early = _early_looks(settings, policy, has_baseline)
    rate = 1 - policy.confidence - sum(look.error_rate for look in early)
    # Most checks end at the first look, so it gets half of that. The shares add up to 1.
    return early + [Look(n, plan, rate * 0.5 ** min(n, len(plans) - 1)) for n, plan in enumerate(plans, 1)]


def measured_figures(settings: Settings) -> list[str]:
    return [figure for figure in CHECKED if figure in settings.measures or figure not in MEASURES]


def _early_looks(first: ResolvedSettings, policy: Policy, has_baseline: bool) -> list[Look]:
    """One, where it is far cheaper than the first look and has something to test."""
    cheap = first.without_flatness()
    if policy.looks == 1 or first.examples < 8 * FEWEST_EARLY or not _has_tests(cheap, policy, has_baseline):
        return []
    # Where the first look measures no more than this one, only fewer examples can keep this one cheap.
    examples = max(first.examples // (16 if cheap == first else 8), FEWEST_EARLY)
    return [Look(EARLY, cheap.changed(examples=examples), EARLY_SHARE * (1 - policy.confidence))]


def compared_figures(settings: Settings, policy: Policy) -> list[str]:
    """With a baseline."""
    return [
        figure for figure in (*measured_figures(settings), *BY_CLASS) if getattr(policy.tolerances, figure) != "off"
    ]


def limited_figures(settings: Settings, policy: Policy) -> list[str]:
    return [figure for figure in measured_figures(settings) if getattr(policy.limits, figure) is not None]


def _has_tests(settings: Settings, policy: Policy, has_baseline: bool) -> bool:
    return bool(limited_figures(settings, policy) or (has_baseline and compared_figures(settings, policy)))


def _require_tests(settings: Settings, policy: Policy, has_baseline: bool) -> None:
    limited = [figure for figure, limit in policy.limits if limit is not None]
    if unmeasured := [figure for figure in limited if figure not in measured_figures(settings)]:
        raise FlatnessError(
            "invalid_request", f"The policy limits {unmeasured[0]}, which is not among the `measures`. Add it to them."
        )
    if not _has_tests(settings, policy, has_baseline):
        raise FlatnessError(
            "nothing_to_check",
            "There is no baseline to compare with, or every tolerance is off, and the policy sets no limit. Give "
            "`--baseline FILE`, or name one with `flatness baselines set main MODEL` and give `--baseline main`, "
            "or set limits under [tool.flatness.limits] in pyproject.toml.",
        )
