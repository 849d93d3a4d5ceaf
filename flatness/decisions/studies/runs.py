"""Which run each checkpoint belongs to, where it comes in that run, and which runs are seeds of one method."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf
from typing import TypeVar

from flatness.decisions.studies.naming import CLOCKS, METRIC_LABEL, REPEATS, label_key, read_name
from flatness.schema.studies import Labels

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)


@dataclass
class Place:
    labels: Labels  # those in the name, and those that were given
    run: str = ""
    method: str = ""
    position: tuple[float, ...] | None = None  # in its run. None where nothing orders it


@dataclass
class _Draft(Place):
    folder: str = ""
    stem: str = ""
    tag: str = ""  # words that tell it from the other runs of its method
    is_best: bool = False
    is_last: bool = False
    has_given_seed: bool = False


def arrange(labels: Mapping[str, Labels]) -> dict[str, Place]:
    """From the labels that were given, by name. Fractions in names count only if checkpoints clash without them."""
    return min((_arranged(labels, keeps_fractions=keeps) for keeps in (False, True)), key=_clashes)


def settings_of(labels: Labels) -> Labels:
    """The hyper-parameters among them."""
    return {
        key: value
        for key, value in sorted(labels.items())
        if key not in (*CLOCKS, *REPEATS) and (isinstance(value, str | bool) or not METRIC_LABEL.fullmatch(key))
    }


def clock_of(labels: Iterable[Labels]) -> str | None:
    """The label that orders most of these checkpoints."""
    counts = Counter(key for each in labels for key in _clocks(each))
    return max(CLOCKS, key=counts.__getitem__) if counts else None


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def _arranged(labels: Mapping[str, Labels], *, keeps_fractions: bool) -> dict[str, Place]:
    drafts = {name: _draft(name, given, keeps_fractions) for name, given in labels.items()}
    for siblings in grouped(drafts.values(), lambda each: (each.folder, *_apart(each.labels).items())).values():
        stems = {each.stem for each in siblings if _clocks(each.labels)}
        for each in siblings:  # a plain `best` or `last` belongs to the only run beside it
            if len(stems) == 1 and (each.is_best or each.is_last) and not each.stem:
                (each.stem,) = stems
    _name_runs([*drafts.values()])
    for run in grouped(drafts.values(), lambda each: each.run).values():
        clock = clock_of(each.labels for each in run)
        for each in run:
            if clock in (clocks := _clocks(each.labels)):
                each.position = (clocks[clock], *clocks.values())
            elif each.is_last:
                each.position = (inf,)
    return {**drafts}


def _draft(name: str, given: Labels, keeps_fractions: bool) -> _Draft:
    given = {label_key(key) if len(key) > 2 else key: value for key, value in given.items()}
    labels, folder, stem, is_numbered, is_best, is_last = read_name(name, keeps_fractions=keeps_fractions)
    has_seed, has_clock, tag = not given.keys().isdisjoint(REPEATS), bool(_clocks(given)), ""
    if has_clock:
        labels.pop("checkpoint", None)
    if not (is_numbered or is_best or is_last):  # so its words are the checkpoint's own, and may be no run's
        if has_seed or has_clock:
            stem = ""
        elif settings_of(given):
            stem, tag = "", stem
    if isinstance(run := given.get("run"), str) and run != name.rpartition("/")[0]:
        reading = read_name(f"{run}/")
        labels, folder, stem = reading.labels | labels, reading.folder, ""
    if "method" in given:
        folder, stem, tag = "", "", "" if "seed" in given else _joined(folder, stem, tag)
    return _Draft(labels | given, "", "", None, folder, stem, tag, is_best, is_last, "seed" in given)


def _name_runs(drafts: Sequence[_Draft]) -> None:
    runs = {(_joined(each.folder, each.stem), *_apart(each.labels).items()) for each in drafts}
    # Folders such as `job-71` and `job-72`, with labels that tell the runs apart by themselves, name no methods.
    is_labelled = all(each.has_given_seed for each in drafts) and (
        1 < len(runs) == len({run[0] for run in runs}) == len({run[1:] for run in runs})
    )
    shared = set.intersection(*({*_apart(each.labels).items()} for each in drafts)) if drafts else set()
    for each in drafts:
        settings = settings_of(each.labels)
        own = {key: f"{key}={value}" for key, value in _apart(each.labels).items() if (key, value) not in shared}
        words = "" if is_labelled else _joined(each.folder, each.stem)
        method = [str(settings.pop("method", "")), words, *(own.get(key, "") for key in settings)]
        repeat = [each.tag, *(own.get(key, "") for key in REPEATS)]
        each.method = ", ".join(filter(None, method)) or "unlabelled"
        each.run = ", ".join(filter(None, (*method, *repeat))) or "unlabelled"


def _apart(labels: Labels) -> Labels:
    """Those that tell runs apart. A `run` in words has been read as a folder."""
    repeats = {key: labels[key] for key in REPEATS if key in labels}
    return settings_of(labels) | {key: at for key, at in repeats.items() if key != "run" or not isinstance(at, str)}


def _clocks(labels: Labels) -> dict[str, float]:
    return {key: at for key in CLOCKS if isinstance(at := labels.get(key), int | float)}


def _joined(*words: str) -> str:
    return "/".join(filter(None, words))


def _clashes(places: Mapping[str, Place]) -> int:
    taken = [(place.run, place.position) for place in places.values() if place.position]
    return len(taken) - len({*taken})
