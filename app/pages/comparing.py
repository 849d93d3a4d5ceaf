"""Jobs side by side: what differs between them, and the ranking where nothing does that matters."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import to_json

from app.jobs.reports import ranking_json
from app.pages.language import label_of
from app.storage.database import Database
from flatness.decisions.fingerprint import differences
from flatness.reports.rankings import SHOWN, ranking_notes, ranking_tables
from flatness.reports.wording import TITLES, Table, number, typed, what_differs, with_interval
from flatness.schema.rankings import Ranking
from flatness.schema.results import Landscape
from flatness.schema.service import Job


def differing(jobs: Mapping[str, Job]) -> tuple[Table, str]:
    """A row for each job, and what keeps the jobs from being compared."""
    results: list[Any] = [job.result for job in jobs.values()]
    names = differences(results)

    def cell(job: Job, result: Any, name: str) -> str:
        made = result.provenance
        others = {
            "the sample": f"{job.dataset} ({made.sample_sha256[:6]})",
            "the engine's revision": str(made.engine),
            "the kind of device": made.device,
            "the search's precision": made.search_precision,
        }
        return others.get(name) or typed(name, getattr(result.settings, name))[:80] or "–"

    rows = [(title, *(cell(job, job.result, name) for name in names)) for title, job in jobs.items()]
    table = Table("What differs", ("Job", *map(label_of, names)), rows if names else [])
    return table, what_differs(results)


def unranked(jobs: Mapping[str, Job]) -> Table:
    results: dict[str, Any] = {name: job.result for name, job in jobs.items()}
    if all(isinstance(each, Landscape) for each in results.values()):
        centres = {name: each.losses[len(each.losses) // 2] for name, each in results.items()}
        rises = {name: max(results[name].losses) - centre for name, centre in centres.items()}
        rows = [(name, number("", centres[name]), number("", rises[name], change=True)) for name in results]
        return Table("Figures", ("Job", "Robust loss", "Highest rise"), [*rows])
    figures = [figure for figure in SHOWN if any(getattr(each, figure) for each in results.values())]
    cells = [
        (name + " (saturated)" * each.saturated, *(with_interval(f, getattr(each, f)) for f in figures))
        for name, each in results.items()
    ]
    return Table("Figures", ("Job", *(TITLES[figure] for figure in figures)), cells)


def ranked(database: Database, project: str, identifiers: Mapping[str, str]) -> bytes:
    """A recipe for the workshop."""
    ranking = Ranking.model_validate_json(ranking_json(database, project, identifiers))
    return to_json({"notes": [*ranking_notes(ranking)], "tables": [each._asdict() for each in ranking_tables(ranking)]})
