"""A study: many checkpoints, measured alike and set side by side. docs/analyses.md has the rules."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, StringConstraints

from flatness.errors import ProblemDetails
from flatness.schema.figures import Estimate, Figures, figures_of, with_fields
from flatness.schema.requests import explained, one_of
from flatness.schema.results import Result

Name = Annotated[str, StringConstraints(pattern=r"^[^\x00-\x1f\x7f]+$", max_length=200)]
LabelValue = Annotated[
    bool | Annotated[int, Field(ge=-(2**53), le=2**53)] | FiniteFloat | Name | Literal[""],
    explained("a finite number, true, false, or one line of at most 200 characters"),
]


def _at_most_32(labels: object) -> object:
    """Before the values are looked at, so that a huge object is refused at once."""
    if isinstance(labels, dict) and len(labels) > 32:
        raise ValueError("Give at most 32 labels.")
    return labels


Labels = Annotated[dict[Name, LabelValue], BeforeValidator(_at_most_32)]
CORRELATED = (*figures_of("flatness"), "clean_average_flatness", "clean_worst_flatness")


class StudiedCheckpoint(Figures):
    """Results are None until they are there, and where `error` says why they never will be.

    Only the checkpoints that could be the best get `held_out`.
    """

    name: str
    labels: Labels = {}
    test: Result | None = None
    train: Result | None = None
    held_out: Result | None = None
    robust_loss_gap: float | None = Field(None, description="Robust loss on test examples less that on training ones.")
    robust_loss_gap_interval: Estimate | None = None
    error: ProblemDetails | None = None


class Correlation(Figures):
    """Across checkpoints. The intervals take them as independent, which the epochs of one run are not."""

    measure: Annotated[str, one_of(CORRELATED)]
    measured_on: Literal["test", "train"]
    against: Literal["robust_loss", "robust_loss_gap"]
    pearson: Estimate
    spearman: Estimate
    checkpoints: int


@with_fields(dict.fromkeys(figures_of("flatness"), (Estimate | None, None)))
class LabelGroup(Figures):
    """The checkpoints that share one value of a hyper-parameter: their means on test examples."""

    label: str
    value: LabelValue
    checkpoints: int
    robust_loss: Estimate


class StudyResult(Figures):
    checkpoints: list[StudiedCheckpoint]
    best: str | None = Field(None, description="The checkpoint with the lowest robust loss: where to stop early.")
    best_chosen_on: Literal["held_out", "test"] = Field(
        "held_out",
        description="`test` where those examples leave one contender, where none could be held out, and until the end.",
    )
    last: str | None = Field(None, description="The latest checkpoint of the run that `best` belongs to.")
    last_minus_best: Estimate | None = Field(
        None, description="In robust loss on test examples: the robust overfitting."
    )
    correlations: list[Correlation] = []
    by_label: list[LabelGroup] = []
    url: str | None = Field(None, description="Its page, on a server.")
