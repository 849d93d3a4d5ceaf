"""A saturated result says nothing of its model: what to tell the user, and how several models agree on a usable ε."""

import math
from typing import TypeVar

from flatness.errors import FlatnessError
from flatness.schema.results import Landscape, Result
from flatness.schema.settings import Settings

AnySettings = TypeVar("AnySettings", bound=Settings)


def pilot_of(settings: AnySettings) -> AnySettings:
    """The least measurement that finds the ε of `settings`. Models that are compared take the smallest of theirs."""
    return settings.without_flatness(examples=2, held_out=False, seed=0, preset="fast")


def saturation(result: Result | Landscape) -> str:
    usable = result.usable_epsilon
    fix = f"`epsilon` {epsilon_text(usable)}, or `auto`" if usable else "a far smaller `epsilon`"
    return (
        f"At ε = {epsilon_text(result.settings.epsilon)} the attack breaks nearly every "
        "example, so losses and flatness show only how large the logits are, and cannot rank or compare models. "
        f"Use {fix}."
    )


def saturated(subject: str, result: Result) -> FlatnessError:
    return FlatnessError("saturated", f"{subject} is saturated, so a check can see nothing. {saturation(result)}")


def epsilon_text(epsilon: float) -> str:
    """As it would be typed. Halves of 1/255 stay fractions of 255."""
    levels = round(epsilon * 255, 6)
    is_fraction = 0 < levels <= 64 and (levels.is_integer() or math.log2(levels).is_integer())
    return f"{levels:g}/255" if is_fraction else f"{epsilon:g}"
