"""Unrelated models, measured on the same examples and ranked. docs/analyses.md has the rules."""

from pydantic import Field

from flatness.errors import ProblemDetails
from flatness.schema.datasets import Decoding
from flatness.schema.figures import Estimate, Figures
from flatness.schema.models import Building
from flatness.schema.results import Result
from flatness.schema.shown import Publishable

# The options that say how to build, feed and read one model. The others must be the same for all.
OWN = (
    "normalize",
    *Building.model_fields,
    *(name for name in Decoding.model_fields if name != "split"),
    *("output", "classes", "fixed_layers", "temperature", "allow_chance", "randomised"),
)
# The options that change which figures there are, or their luck, and not what any of them means.
INCIDENTAL = (
    *("seed", "measures", "precision", "sweeps", "monte_carlo_error", "max_sweeps", "auto_epsilon"),
    *("epsilons", "average_radii", "worst_radii", "points", "directions", "surface"),
)
PAIRED = ("robust_error", "clean_error", "robust_loss", "clean_loss")


class RankedModel(Figures):
    name: str
    rank: int | None = Field(None, description="By robust error, from 1. None if it is saturated or has failed.")
    ranks: dict[str, int] = Field({}, description="By each figure. A saturated model has only the clean ones.")
    result: Result | None = None
    error: ProblemDetails | None = None


class Difference(Figures):
    """`model` less `minus`, example by example. Robust figures are None if either is saturated."""

    model: str
    minus: str
    robust_error: Estimate | None
    clean_error: Estimate | None
    robust_loss: Estimate | None
    clean_loss: Estimate | None


class Ranking(Publishable):
    models: list[RankedModel] = Field(description="The most robust first, then the saturated, then those that failed.")
    differences: list[Difference]
