"""What a study may be given: models to measure, or results that were measured already."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import Field, ValidationError

from flatness.decisions.studies.naming import names_of
from flatness.errors import FlatnessError, ProblemDetails
from flatness.inputs.archives import first_bytes
from flatness.schema.requests import invalid_request
from flatness.schema.results import Measurement, Result
from flatness.schema.service import StudyEntry
from flatness.schema.studies import Labels, StudiedCheckpoint, StudyResult

# On test examples, or on those and on training examples, or of each checkpoint of a run.
Measured = Result | tuple[Result, Result] | StudyResult


class TrackedStudy(StudyResult):
    """A study that keeps what it takes to join others."""

    robust_losses: dict[str, list[float]] = Field({}, description="Of each test example, by checkpoint.")


class GivenEntry(StudyEntry):
    held_out: Result | None = Field(None, exclude=True)  # a server takes none


def by_name(models: Sequence[Any] | Mapping[str, Any]) -> dict[str, Any]:
    if isinstance(models, Mapping) and models:
        return dict(models)
    paths = [models] if isinstance(models, str | os.PathLike) else [*models]
    if not all(isinstance(path, str | os.PathLike) for path in paths):
        raise FlatnessError("invalid_request", 'Modules and results need names. Give a dict, as in {"epoch-1": ...}.')
    return dict(zip(names_of(paths), paths, strict=True))


def measured_fields(member: object) -> dict[str, Any] | None:
    """Those of a `StudyEntry`, for a result or a file of `flatness measure --json`. None for a model."""
    if isinstance(member := _opened(member), StudyResult):
        raise FlatnessError("invalid_request", "This is a whole study, not one checkpoint. Give it to `study`.")
    test, train = member if isinstance(member, tuple) and len(member) == 2 else (member, None)
    if not isinstance(test, Result):
        return None
    losses = test.per_example.robust_loss if isinstance(test, Measurement) else None
    test, train = (each.result if isinstance(each, Measurement) else each for each in (test, train))
    return {"test": test, "train": train, "robust_losses": losses}


def measured_entries(
    members: Mapping[str, object], labels: Mapping[str, Labels], options: Mapping[str, object]
) -> list[StudyEntry]:
    """An entry for each if they are results, or for each of a study's checkpoints. Empty if they are models."""
    folders = _folders(members)
    known = [own for name in members if (own := _entries(name, _opened(members[name]), labels[name], folders[name]))]
    if known and len(known) < len(members):
        raise mixed()
    entries = [entry for own in known for entry in own]
    for name, value in options.items():
        if value is not None and not all(_was_measured_with(each.test, name, value) for each in entries if each.test):
            raise FlatnessError(
                "invalid_request", f"These results are measured already, so `{name}` cannot apply. Leave it out."
            )
    require_alike(entries)
    return entries


def require_alike(entries: Sequence[StudyEntry]) -> None:
    from flatness.decisions.ranking import require_comparable  # it brings NumPy, which most commands do without

    tests = {str(entry.name): entry.test for entry in entries if entry.test}
    trains = {f"{entry.name} (train)": entry.train for entry in entries if entry.train}
    require_comparable(tests)
    require_comparable(trains)
    require_comparable(tests | trains, but=("split", "examples", "held_out", "the sample"))


def as_checkpoint(entry: StudyEntry | StudiedCheckpoint) -> StudiedCheckpoint:
    return StudiedCheckpoint(**{name: value for name, value in entry if name in StudiedCheckpoint.model_fields})


def mixed() -> FlatnessError:
    return FlatnessError(
        "invalid_request", "A study takes models or results, and not both. Measure the models first, or give only them."
    )


def no_data() -> FlatnessError:
    return FlatnessError("invalid_request", "To measure checkpoints, a study needs a dataset (`--dataset`).")


def total_failure(errors: Iterable[tuple[str, ProblemDetails | None]]) -> FlatnessError | None:
    """If every one of the models failed: the first one's error."""
    listed = [*errors]
    name, first = listed[0] if listed else ("", None)
    if first is None or not all(error for _, error in listed):
        return None
    return each_failed(name, FlatnessError.from_problem(first), len(listed))


def each_failed(name: str, first: FlatnessError, count: int) -> FlatnessError:
    return FlatnessError(
        first.code, first.about(name).detail + f" Each of the {count} failed." * (count > 1), first.status
    )


def _was_measured_with(result: Result, option: str, value: object) -> bool:
    """The same FLATNESS_* variables may still be set."""
    return option in dict(result.settings) and result.settings.changed(**{option: value}) == result.settings


def _entries(name: str, member: object, labels: Labels, folder: str) -> list[StudyEntry]:
    if not isinstance(member, StudyResult):
        fields = measured_fields(member)
        return [StudyEntry.parse(fields | {"name": name, "labels": labels})] if fields else []
    losses = member.robust_losses if isinstance(member, TrackedStudy) else {}
    entries: list[StudyEntry] = []
    for each in member.checkpoints:
        found = {"test": each.test, "train": each.train, "held_out": each.held_out}
        fields = {"error": each.error} if each.error else found | {"robust_losses": losses.get(each.name)}
        if each.error or each.test:  # a study that still runs has others
            entries.append(GivenEntry.parse(fields | {"name": folder + each.name, "labels": each.labels | labels}))
    if not entries:
        raise FlatnessError("no_result", f"The study {name} has no result yet. Wait for it, or leave it out.", 409)
    return entries


def _folders(members: Mapping[str, object]) -> dict[str, str]:
    """What the names of a study's checkpoints start with. A file name that every study has says nothing."""
    are_files = all(isinstance(member, str | os.PathLike) for member in members.values())
    if are_files and len({name.rpartition("/")[2] for name in members}) == 1:
        return {name: "".join(name.rpartition("/")[:2]) for name in members}
    return {name: f"{name}/" for name in members}


def _opened(member: object) -> object:
    is_json = isinstance(member, str | os.PathLike) and Path(member).suffix.lower() == ".json"
    return _read_result(Path(str(member))) if is_json else member


def _read_result(path: Path) -> Result | StudyResult:
    first_bytes(path)  # for its error
    try:
        fields = json.loads(path.read_bytes())
        if "checkpoints" in fields:
            return TrackedStudy.model_validate(fields)
        return (Measurement if "per_example" in fields else Result).model_validate(fields)
    except (ValueError, TypeError, RecursionError) as error:
        reason = invalid_request(error.errors()[:1]).detail if isinstance(error, ValidationError) else f"{error}."
        raise FlatnessError(
            "invalid_request", f"{path} holds no measurement. {reason} Give what `flatness measure --json` prints."
        ) from None
