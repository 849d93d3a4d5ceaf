"""The pages that start something. Their script sends what is filled in to the API."""

import re
from contextlib import suppress
from dataclasses import dataclass, field

from fastapi import APIRouter, Response

from app.access.roles import Writer
from app.pages.fields import fields_of, filled_from
from app.pages.rendering import SignedIn, Viewer
from app.services import Served, Services
from app.storage.queries import Paging
from flatness.errors import FlatnessError
from flatness.reports.wording import typed
from flatness.schema.checks import Limits, Policy, Tolerances
from flatness.schema.datasets import BUILT_IN
from flatness.schema.figures import MEASURES
from flatness.schema.service import Check, JobRequest, Subject
from flatness.schema.settings import DEFAULT_MEASURES, LandscapeSettings, Options, ResolvedOptions, Settings

LISTED = 200  # uploads, in a choice
SHOWN_FIRST = ("split", "examples", "epsilon", "measures", "direction")

router = APIRouter(include_in_schema=False)


@dataclass
class Start:
    """What a form holds at first."""

    values: dict[str, str]
    runs: dict[str, str | None] = field(default_factory=dict)  # uploads that are chosen together, with their names
    candidate_name: str | None = None


@router.get("/jobs/new")
def new_job(viewer: Viewer, _: Writer, services: Served, like: str = "", checkpoint: str = "") -> Response:
    values = {"checkpoint": checkpoint}
    if like:
        job = services.jobs.get(viewer.project, like)
        values = _asked(job.dataset, job.settings, job.device) | {"checkpoint": job.checkpoint}
        values |= {"keep_points": "true"} if job.keep_points else {}
    landscape = fields_of(LandscapeSettings, but=(*SHOWN_FIRST, *Options.model_fields))
    own = fields_of(JobRequest, but=(*Settings.model_fields, *Subject.model_fields))
    return _form(viewer, services, "new_job", Start(values), landscape_fields=[*landscape], job_fields=[*own])


@router.get("/checks/new")
def new_check(
    viewer: Viewer, _: Writer, services: Served, like: str = "", checkpoint: str = "", baseline: str = ""
) -> Response:
    names = [each.name for each in services.baselines.list(viewer.project, Paging(LISTED)).items]
    start = Start({"checkpoint": checkpoint, "baseline": baseline or next(iter(names), "")})
    for latest in services.checks.list(viewer.project, Paging(1), start.values["baseline"] or None).items:
        start.values["dataset"] = f"{latest.dataset}/{latest.settings.split}"
    if like:
        check = services.checks.get(viewer.project, like)
        values = _asked(check.dataset, check.settings, check.device) | _labels(check) | {"norm": check.settings.norm}
        values |= {"checkpoint": check.checkpoint, "baseline": check.baseline_name or ""}
        values |= filled_from(check.policy, "policy.") | filled_from(check.policy.limits, "policy.limits.")
        values |= filled_from(check.policy.tolerances, "policy.tolerances.")
        runs = {} if check.baseline_name else {run.checkpoint: run.name for run in check.baseline_runs}
        start = Start(values, runs, check.checkpoint_name)
    policy = {
        "policy.": [*fields_of(Policy, but=("tolerances", "limits"))],
        "policy.tolerances.": [*fields_of(Tolerances)],
        "policy.limits.": [*fields_of(Limits)],
    }
    # A baseline that has been deleted stays chosen, so that no other takes its place unnoticed.
    offered = dict.fromkeys(filter(None, (*names, start.values["baseline"])))
    return _form(viewer, services, "new_check", start, "the baseline's, or else L∞", baselines=offered, policy=policy)


@router.get("/studies/new")
def new_study(viewer: Viewer, _: Writer, services: Served, like: str = "") -> Response:
    start = Start({})
    if like and (study := services.studies.standing(viewer.project, like).study).settings:
        values = _asked(study.dataset, study.settings, "any") | {"name": study.name}
        train = {"train_dataset": f"{study.train_dataset}/{study.train_split}"} if study.train_dataset else {}
        start = Start(values | train, {**services.studies.uploads(viewer.project, like)})
    return _form(viewer, services, "new_study", start, study=None)


@router.get("/studies/{study_id}/add")
def add_to_study(study_id: str, viewer: Viewer, _: Writer, services: Served) -> Response:
    study = services.studies.standing(viewer.project, study_id).study
    return _form(viewer, services, "new_study", Start({}), study=study)


@router.get("/baseline")  # not under /baselines, where any word may be a name
def set_baseline(
    viewer: Viewer, _: Writer, services: Served, name: str = "", checkpoint: str = "", like: str = ""
) -> Response:
    start = Start({"name": name}, {checkpoint: None} if checkpoint else {})
    if like:
        check = services.checks.get(viewer.project, like)
        start = Start({"name": check.baseline_name or ""} | _labels(check), {check.checkpoint: check.checkpoint_name})
    with suppress(FlatnessError):  # it is a new one
        if (kept := services.baselines.get(viewer.project, start.values["name"])).epsilon is not None:
            start.values |= {"epsilon": typed("epsilon", kept.epsilon), "norm": kept.norm}
    return _form(viewer, services, "set_baseline", start)


def _asked(dataset: str, settings: ResolvedOptions, device: str) -> dict[str, str]:
    values = (
        filled_from(settings)
        | {"dataset": f"{dataset}/{settings.split}"}
        | ({"device": device} if device != "any" else {})
    )
    if isinstance(settings, LandscapeSettings):  # what its direction gave by default must not stick to another
        usual = filled_from(LandscapeSettings(direction=settings.direction, surface=settings.surface).resolved(2))
        given = {name: text for name, text in values.items() if name == "epsilon" or text != usual.get(name)}
        return (
            given
            | filled_from(LandscapeSettings(surface=settings.surface))
            | {"direction": settings.direction, "examples": values["examples"]}
        )
    return values


def _labels(check: Check) -> dict[str, str]:
    return {"labels": "\n".join(f"{key}={typed('', value)}" for key, value in check.labels.items())}


def _form(
    viewer: SignedIn, services: Services, template: str, start: Start, usual_norm: str = "linf", **more: object
) -> Response:
    values, uploads = start.values, services.checkpoints.list(viewer.project, Paging(LISTED))
    wanted = start.runs | ({values["checkpoint"]: start.candidate_name} if values.get("checkpoint") else {})
    found = services.checkpoints.among(viewer.project, wanted)
    chosen = [
        found[each].model_copy(update={"name": name or found[each].name})
        for each, name in wanted.items()
        if each in found
    ]
    stored = services.datasets.list(viewer.project, Paging(LISTED))
    splits = [f"{each.name}/{each.split}" for each in stored.items]
    splits += [f"{name}/{split}" for split in ("test", "train") for name in BUILT_IN]
    splits.sort(key=lambda split: bool(re.search("(?i)(?<![a-z])train(ing)?(?![a-z])", split)))  # the first is chosen
    options = (*fields_of(Options, but=SHOWN_FIRST), *fields_of(Subject, but=("checkpoint", "dataset")))
    measured = values.get("measures", ", ".join(DEFAULT_MEASURES)).split(", ")
    return viewer.render(
        template,
        values=values,
        runs=start.runs,
        gone=len(wanted) - len(found),
        checkpoints=[*chosen, *(each for each in uploads.items if each.id not in wanted)],
        more_checkpoints=uploads.next,
        splits=dict.fromkeys([*splits, *filter(None, map(values.get, ("dataset", "train_dataset")))]),
        more_splits=stored.next,
        measures={name: name in measured for name in MEASURES[1:]},
        common_fields=[each._replace(default=usual_norm) if each.name == "norm" else each for each in options],
        measure_fields=[*fields_of(Settings, but=(*SHOWN_FIRST, *Options.model_fields))],
        **more,
    )
