"""The pages that start something. Their script sends what is filled in to the API."""

import re

from fastapi import APIRouter, Response

from app.access.roles import Writer
from app.pages.fields import fields_of, filled_from
from app.pages.rendering import SignedIn, Viewer
from app.services import Served, Services
from app.storage.queries import Paging
from flatness.schema.checks import Limits, Policy, Tolerances
from flatness.schema.datasets import BUILT_IN
from flatness.schema.figures import MEASURES
from flatness.schema.service import Check, Job, Subject
from flatness.schema.settings import DEFAULT_MEASURES, LandscapeSettings, Options, Settings

LISTED = 200  # uploads, in a choice
SHOWN_FIRST = ("split", "examples", "epsilon", "auto_epsilon", "measures", "direction")

router = APIRouter(include_in_schema=False)


@router.get("/jobs/new")
def new_job(viewer: Viewer, _: Writer, services: Served, like: str = "", checkpoint: str = "") -> Response:
    values = _like(services.jobs.get(viewer.project, like)) if like else {"checkpoint": checkpoint}
    landscape = fields_of(LandscapeSettings, but=(*SHOWN_FIRST, *Options.model_fields))
    return _form(viewer, services, "new_job", values, landscape_fields=[*landscape])


@router.get("/checks/new")
def new_check(
    viewer: Viewer, _: Writer, services: Served, like: str = "", checkpoint: str = "", baseline: str = ""
) -> Response:
    names = [each.name for each in services.baselines.list(viewer.project, Paging(LISTED)).items]
    values, runs = {"checkpoint": checkpoint, "baseline": baseline or next(iter(names), "")}, []
    for latest in services.checks.list(viewer.project, Paging(1), values["baseline"] or None).items:
        values["dataset"] = _like(latest)["dataset"]
    if like:
        check = services.checks.get(viewer.project, like)
        runs = [] if check.baseline_name else [run.checkpoint for run in check.baseline_runs]
        labels = "\n".join(f"{key}={value}" for key, value in check.labels.items())
        values = _like(check) | {"baseline": check.baseline_name or "", "labels": labels}
        values |= filled_from(check.policy, "policy.") | filled_from(check.policy.limits, "policy.limits.")
        values |= filled_from(check.policy.tolerances, "policy.tolerances.")
    policy = {
        "policy.": [*fields_of(Policy, but=("tolerances", "limits"))],
        "policy.tolerances.": [*fields_of(Tolerances)],
        "policy.limits.": [*fields_of(Limits)],
    }
    return _form(viewer, services, "new_check", values, runs, baselines=names, policy=policy)


@router.get("/studies/new")
def new_study(viewer: Viewer, _: Writer, services: Served) -> Response:
    return _form(viewer, services, "new_study", {}, study=None)


@router.get("/studies/{study_id}/add")
def add_to_study(study_id: str, viewer: Viewer, _: Writer, services: Served) -> Response:
    return _form(viewer, services, "new_study", {}, study=services.studies.standing(viewer.project, study_id).study)


@router.get("/baseline")  # not under /baselines, where any word may be a name
def set_baseline(viewer: Viewer, _: Writer, services: Served, name: str = "", checkpoint: str = "") -> Response:
    return _form(viewer, services, "set_baseline", {"name": name}, [checkpoint] if checkpoint else [])


def _like(work: Job | Check) -> dict[str, str]:
    values = filled_from(work.settings) | {
        "checkpoint": work.checkpoint,
        "dataset": f"{work.dataset}/{work.settings.split}",
    }
    if isinstance(work.settings, LandscapeSettings):
        values["direction"] = work.settings.direction
    if isinstance(work, Job):
        values["device"] = work.device
    return values | ({"epsilon": "auto"} if work.settings.auto_epsilon else {})


def _form(
    viewer: SignedIn,
    services: Services,
    template: str,
    values: dict[str, str],
    runs: list[str] | None = None,
    **more: object,
) -> Response:
    uploads = services.checkpoints.list(viewer.project, Paging(LISTED))
    checkpoints = {each.id: each for each in uploads.items}
    for wanted in {*(runs or ()), values.get("checkpoint") or ""} - {"", *checkpoints}:
        checkpoints |= {
            each.id: each for each in services.checkpoints.list(viewer.project, Paging(1, None, wanted)).items
        }
    stored = services.datasets.list(viewer.project, Paging(LISTED))
    splits = [f"{each.name}/{each.split}" for each in stored.items]
    splits += [f"{name}/{split}" for split in ("test", "train") for name in BUILT_IN]
    splits.sort(key=lambda split: bool(re.search("(?i)(?<![a-z])train(ing)?(?![a-z])", split)))  # the first is chosen
    options = (*fields_of(Options, but=SHOWN_FIRST), *fields_of(Subject, but=("checkpoint", "dataset")))
    return viewer.render(
        template,
        values=values,
        runs=runs or [],
        checkpoints=checkpoints.values(),
        more_checkpoints=uploads.next,
        splits=dict.fromkeys([*splits, *filter(None, [values.get("dataset")])]),
        more_splits=stored.next,
        measures=dict.fromkeys(MEASURES[1:], False)
        | dict.fromkeys(values.get("measures", ", ".join(DEFAULT_MEASURES)).split(", ")[1:], True),
        common_fields=options,
        measure_fields=[*fields_of(Settings, but=(*SHOWN_FIRST, *Options.model_fields))],
        **more,
    )
