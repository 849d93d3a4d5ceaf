"""A study: many checkpoints, measured alike and set side by side. docs/analyses.md has the rules."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, FiniteFloat, StringConstraints

from flatness.errors import ProblemDetails
from flatness.schema.figures import FIGURES, Estimate, Figures, figures_of, with_fields
from flatness.schema.requests import explained, one_of
from flatness.schema.results import Result
from flatness.schema.shown import Publishable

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


def label_value(text: str) -> LabelValue:
    if re.fullmatch(r"[-+]?[0-9]{1,15}(\.0*)?", text):
        return int(text.partition(".")[0])
    return float(text) if re.fullmatch(r"[-+]?[0-9]{0,15}\.?[0-9]{1,20}([eE][-+]?[0-9]{1,2})?", text) else text


def _is_whole(value: object) -> bool:
    return isinstance(value, float) and value.is_integer() and abs(value) < 1e15


def as_meant(labels: object) -> object:
    """A number is one however it is written, and a null label is absent."""
    if not isinstance(labels, Mapping):
        return {} if labels is None else labels
    return {
        key: label_value(str(value)) if isinstance(value, str) or _is_whole(value) else value
        for key, value in labels.items()
        if value is not None
    }


Labels = Annotated[dict[Name, LabelValue], BeforeValidator(_at_most_32)]
StudyLabels = Annotated[
    Labels, BeforeValidator(as_meant, json_schema_input_type=dict[str, bool | float | str | None] | None)
]
AVERAGED = (*figures_of("error", "loss", "flatness"), "robust_loss_gap")
CORRELATED = (*figures_of("flatness"), "clean_average_flatness", "clean_worst_flatness")


class StudiedCheckpoint(Figures):
    """Results are None until they are there, and where `error` says why they never will be.

    Only the checkpoints that could be the best, of the study or of their run, get `held_out`.
    """

    name: str
    labels: dict[str, LabelValue] = {}
    run: str = ""
    method: str = ""
    test: Result | None = None
    train: Result | None = None
    held_out: Result | None = None
    robust_loss_gap: float | None = Field(None, description="Robust loss on test examples less that on training ones.")
    robust_loss_gap_interval: Estimate | None = None
    error: ProblemDetails | None = None

    @property
    def is_saturated(self) -> bool:
        return bool(self.test and self.test.saturated)

    @property
    def is_ranked(self) -> bool:
        return bool(self.test and not self.error and not self.test.saturated)

    def figure(self, name: str, part: str = "test") -> Estimate | None:
        """One of `AVERAGED` or `CORRELATED`, if it is there and may be set beside other checkpoints'."""
        result: Result | None = getattr(self, "train" if name == "robust_loss_gap" else part)
        if not self.is_ranked or result is None or result.saturated:
            return None
        if name == "robust_loss_gap":
            return self.robust_loss_gap_interval
        return getattr(result, name) if name in FIGURES else getattr(result.clean_flatness, name.split("_")[1], None)


class Correlation(Figures):
    """Across checkpoints. The intervals take runs as the units, so those of a single run are -1 to 1."""

    measure: Annotated[str, one_of(CORRELATED)]
    measured_on: Literal["test", "train"]
    against: Literal["robust_loss", "robust_loss_gap"]
    pearson: Estimate
    spearman: Estimate
    checkpoints: int
    runs: int = 1


class OverRuns(Figures):
    """A mean over runs, or the difference of two, with its 95% interval. One run gives no interval."""

    value: float
    low: float | None = None
    high: float | None = None
    runs: int


@with_fields(dict.fromkeys(AVERAGED, (OverRuns | None, None)))
class Means(Figures):
    """On test examples, of one checkpoint from each run."""

    robust_loss: OverRuns | None = None
    robust_error: OverRuns | None = None


class LabelGroup(Means):
    """The runs that share one value of a hyper-parameter, each at its best checkpoint."""

    label: str
    value: LabelValue
    checkpoints: int
    runs: int = 1


class Stopping(Figures):
    best: str | None = Field(None, description="The checkpoint with the lowest robust loss. Never a saturated one.")
    best_chosen_on: Literal["held_out", "test"] = Field(
        "held_out",
        description="`test` where those examples leave one contender, where none could be held out, and until the end.",
    )
    last: str | None = Field(None, description="The latest checkpoint of `best`'s run. None if nothing orders them.")
    last_minus_best: Estimate | None = Field(
        None, description="In robust loss on test examples: the robust overfitting. None if `last` is saturated."
    )


class StudiedRun(Stopping):
    name: str
    method: str
    checkpoints: list[str]


class Outcome(Figures):
    best: Means
    last: Means
    last_minus_best: OverRuns | None


class Method(Outcome):
    """Runs that differ only in their seed: the means of their best checkpoints, and of their last."""

    name: str
    runs: list[str]


class Contrast(Outcome):
    """One method's means less another's."""

    method: str
    minus: str


class StudyResult(Stopping, Publishable):
    checkpoints: list[StudiedCheckpoint]
    final: bool = Field(True, description="False while it runs, and once cancelled: then `best` is no advice.")
    runs: list[StudiedRun] = []
    methods: list[Method] = Field([], description="The lowest mean robust loss comes first.")
    contrasts: list[Contrast] = []
    correlations: list[Correlation] = []
    by_label: list[LabelGroup] = []
    url: str | None = Field(None, description="Its page, on a server.")
