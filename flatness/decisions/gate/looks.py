"""What a check measures at each look, and how much of its false-alarm rate each look may spend."""

from typing import NamedTuple

from flatness.errors import FlatnessError
from flatness.presets import schedule_of
from flatness.schema.checks import Policy
from flatness.schema.figures import CHECKED, FIGURES, MEASURES
from flatness.schema.settings import MOST_EXAMPLES, ResolvedSettings, Settings


class Look(NamedTuple):
    number: int  # from 1
    settings: ResolvedSettings
    error_rate: float


def plan_looks(settings: ResolvedSettings, available: int, policy: Policy, *, has_baseline: bool) -> list[Look]:
    """`settings` are the first look's. Later ones double the examples or, without any, the draws."""
    _require_tests(settings, policy, has_baseline)
    plans, most = [settings], min(available, MOST_EXAMPLES)
    while len(plans) < policy.looks:
        last = plans[-1]
        if last.examples < most:
            plans.append(last.changed(examples=min(2 * last.examples, most)))
        elif any(FIGURES[figure].has_draws for figure in measured_figures(settings)):
            sweeps = schedule_of(last).average.sweeps
            plans.append(last.changed(sweeps=min(4 * sweeps, 1000)))
        else:
            break
    # Most checks end at the first look, so it gets half of the rate. The shares add up to 1.
    shares = [0.5 ** min(number, len(plans) - 1) for number in range(1, len(plans) + 1)]
    return [
        Look(n, plan, (1 - policy.confidence) * share)
        for n, (plan, share) in enumerate(zip(plans, shares, strict=True), 1)
    ]


def measured_figures(settings: Settings) -> list[str]:
    return [figure for figure in CHECKED if figure in settings.measures or figure not in MEASURES]


def _require_tests(settings: Settings, policy: Policy, has_baseline: bool) -> None:
    limited = [figure for figure, limit in policy.limits if limit is not None]
    if unmeasured := [figure for figure in limited if figure not in measured_figures(settings)]:
        raise FlatnessError(
            "invalid_request", f"The policy limits {unmeasured[0]}, which is not among the `measures`. Add it to them."
        )
    compared = [figure for figure in measured_figures(settings) if getattr(policy.tolerances, figure) != "off"]
    if not limited and not (has_baseline and compared):
        raise FlatnessError(
            "nothing_to_check",
            "There is no baseline to compare with, or every tolerance is off, and the policy sets no limit. Give "
            "`--baseline FILE`, or name one with `flatness baselines set main MODEL` and give `--baseline main`, "
            "or set limits under [tool.flatness.limits] in pyproject.toml.",
        )
