"""What there is to say of each kind of outcome: in full for a command or a notebook, and briefly for `print`."""

from flatness.reports import findings, rankings, studies, wording
from flatness.reports.wording import TITLES, Table, conditions, with_interval
from flatness.schema.checks import Comparison
from flatness.schema.figures import FIGURES, MEASURES
from flatness.schema.rankings import Ranking
from flatness.schema.results import Landscape, Result
from flatness.schema.studies import StudyResult

Outcome = Result | Landscape | Comparison | StudyResult | Ranking

BRIEF_ROWS = 10
FURTHER = (*(name for name in MEASURES if name not in FIGURES), "robustness_curve", "average_sweep", "worst_sweep")


def in_full(outcome: Outcome) -> list[Table | str]:
    """The conclusion comes last, where a terminal leaves it in sight."""
    parts: list[Table | str | None]
    if isinstance(outcome, Result | Landscape):
        tables = wording.result_tables(outcome) if isinstance(outcome, Result) else [wording.landscape_table(outcome)]
        parts = [*tables, *wording.notes(outcome), wording.saturation_note(outcome)]
    elif isinstance(outcome, Comparison):
        worsened = findings.worsened_table(outcome) if outcome.worsened and outcome.verdict != "passed" else None
        parts = [findings.sides_sentence(outcome), worsened, findings.findings_table(outcome)]
        parts += [findings.verdict_sentence(outcome), *findings.explanations(outcome)]
    elif isinstance(outcome, StudyResult):
        parts = [*studies.study_tables(outcome), *studies.study_notes(outcome), studies.study_sentence(outcome)]
    else:
        parts = [*rankings.ranking_tables(outcome), *rankings.ranking_notes(outcome)]
    url = getattr(outcome, "url", None)
    return [*filter(None, (*parts, url and f"Its page is {url}"))]


def brief(outcome: Outcome) -> list[str]:
    lines: list[str | None]
    if isinstance(outcome, Result):
        known = {name: each for name in FIGURES if (each := getattr(outcome, name))}
        figures = (f"  {TITLES[name]:22} {with_interval(name, each)}" for name, each in known.items())
        others = ", ".join(name for name in FURTHER if getattr(outcome, name))
        lines = [
            f"On {conditions(outcome.settings)}:",
            *figures,
            others and f"Also: {others}.",
            wording.saturation_note(outcome),
        ]
    elif isinstance(outcome, Landscape):
        span = f"Robust loss from {min(outcome.losses):.3f} to {max(outcome.losses):.3f}."
        lines = [f"{wording.landscape_table(outcome).title}.", span, wording.saturation_note(outcome)]
    elif isinstance(outcome, Comparison):
        lines = [findings.sides_sentence(outcome), findings.verdict_sentence(outcome), *findings.explanations(outcome)]
    elif isinstance(outcome, StudyResult):
        counts = ", ".join(f"{name}: {len(getattr(outcome, name))}" for name in ("checkpoints", "runs", "methods"))
        lines = [f"A study ({counts}).", studies.left_out(outcome), studies.study_sentence(outcome)]
    else:
        table = next(rankings.ranking_tables(outcome))
        rows = (f"  {rank:9} {error:24} {name}" for rank, name, error, *_ in table.rows[:BRIEF_ROWS])
        lines = [f"Robust error on {table.title}:", *rows, "  …" * (len(table.rows) > BRIEF_ROWS)]
    return [*filter(None, lines)]


def as_csv(outcome: StudyResult | Ranking) -> str:
    return rankings.ranking_csv(outcome) if isinstance(outcome, Ranking) else studies.study_csv(outcome)
