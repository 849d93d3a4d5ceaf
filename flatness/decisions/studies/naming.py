"""Names for checkpoints, and what such a name says about its checkpoint."""

import json
import os
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from flatness.errors import FlatnessError, nearest
from flatness.schema.models import is_on_a_hub
from flatness.schema.requests import invalid_request
from flatness.schema.studies import Labels, StudyLabels, label_value

CLOCKS = ("epoch", "step", "iteration", "checkpoint")  # labels that say how far training has got
REPEATS = ("seed", "run", "version", "trial", "repeat", "fold")  # labels that tell the runs of one method apart
SPELLINGS = {"e": "epoch", "ep": "epoch", "global_step": "step", "it": "iteration", "iter": "iteration"}
SPELLINGS |= {"s": "seed", "rep": "repeat", "replicate": "repeat"}

_START, _END = "(?<![a-z0-9])", "(?![a-z0-9=])"
_FILLER = "(?:checkpoint|ckpt|chkpt|model|net|weight|snapshot|state_dict|result|lightning_log)s?"
_METHOD = "(?:averag|avg|clip|decay|ensembl|nois|norm|perturb|soup)"  # of which a filler is a part: weight-averaging
_SETTING = (
    "(?:lr|wd|decay|eps|epsilon|alpha|beta|gamma|lambda|rho|momentum|dropout|bs|batch|size|width|depth|layers|steps"
    "|epochs|prune|pruned|sparsity|wideresnet|resnext|resnet|vgg|wrn|densenet|vit|cifar)"
)
_METRIC = "(?:loss|acc|accuracy|err|error|score|top[15]|f1|auc|iou)"
_SPLIT = "(?:val|valid|validation|test|train|robust|rob|adv|clean|pgd)"


def _pattern(text: str) -> re.Pattern[str]:
    return re.compile(text, re.IGNORECASE | re.ASCII)


SUFFIX = _pattern(r"(?<=[^/])\.[a-z][a-z0-9]*$")
MODEL_SUFFIXES = _pattern(r"(\.(pt|pt2|pth|ckpt|tar|bin|jit|ts|onnx|safetensors|json))+$")
CLOCK = _pattern(
    r"(?<!max_)(?<!warmup_)(?<!lr_)(?<!pgd_)(?<!num_)"
    rf"(epoch|{_START}(?:global_step|step|iteration|iter|it|ep|(?<!\.)e(?=\d)))[-_=. ]?(\d{{1,15}}(?:\.\d+)?k?)"
)
REPEAT = _pattern(rf"{_START}({'|'.join(REPEATS)}|replicate|rep|s(?=\d{{1,4}}{_END}))[-_= ]?(\d{{1,15}}){_END}(?!\.\d)")
NUMBERED_FOLDER = _pattern(r"(?<![^/])(\d{1,15})(?![^/])")
NUMBERED_CHECKPOINT = _pattern(rf"{_START}{_FILLER}[-_. ]?(\d{{1,15}}k?){_END}(?!\.\d)")
# At the start or the end of a file's name, unless it is part of a longer number or the value of a setting.
NUMBER = _pattern(
    rf"^(\d{{1,15}}k?)(?=$|[-_ ]+(?:$|{_FILLER}|\d+\.\d))"
    rf"|(?:{_START}(?!(?:{_SETTING}|pgd|e)[-_ ])(?<!\.)(?<!vit_)[a-z][a-z0-9]*(?<!\de)|(?<= ))"
    r"[-_ ](\d{1,15}k?)(?=(?:[-_ ]+\d+\.\d+)?[-_ ]*$)"
)
PAIR = _pattern(r"([a-z][a-z0-9]*(?:_[a-z]+)*)=([-+]?[0-9.]*[0-9](?:e[-+]?[0-9]+)?|[a-z0-9]+)")
METRIC = _pattern(rf"{_START}(?:{_SPLIT}[-_]?)*{_METRIC}\d?[-_=]?\d+(?:\.\d+)?")
METRIC_LABEL = _pattern(rf"(?:.*[-_/ ]|{_SPLIT})?{_METRIC}\d?")
FRACTION = _pattern(rf"({_START}{_SETTING}[-_=]?\d+\.\d+)|{_START}(?:[a-z]\w*?=?)?\d+\.\d+")
BEST, LAST = _pattern(f"{_START}best{_END}"), _pattern(f"{_START}(?:last|latest|final){_END}")
WORDLESS = _pattern(f"{_START}{_FILLER}{_END}(?![-_ ]{_METHOD})")


class Reading(NamedTuple):
    labels: Labels
    folder: str  # the words that are left of it
    stem: str  # and of the file's own name
    is_numbered: bool  # the file's own name has a clock or a seed, so its words name a run
    is_best: bool
    is_last: bool


def names_of(models: Sequence[str | os.PathLike[str]]) -> list[str]:
    if not models:
        raise FlatnessError("invalid_request", "Give at least one checkpoint.")
    return shortened([*map(path_of, models)])


def path_of(model: str | os.PathLike[str]) -> str:
    if is_on_a_hub(model):
        return str(model)
    return Path(os.path.abspath(model)).as_posix()  # noqa: PTH100 - `resolve` would follow links


def shortened(paths: Sequence[str]) -> list[str]:
    """Each path from where they start to differ, without its suffix unless that is all that differs."""
    files = [path for path in paths if not is_on_a_hub(path)]
    levels = zip(*(path.split("/")[:-1] for path in files if "/" in path), strict=False)
    shared = "".join(f"{level[0]}/" for level in takewhile(lambda level: len({*level}) == 1, levels))
    names = {path: path.removeprefix(shared) for path in files}
    stems = {path: SUFFIX.sub("", name) for path, name in names.items()}
    chosen = stems if len({*stems.values()}) == len(stems) else names
    return [chosen.get(path, path) for path in paths]


def read_name(name: str, *, keeps_fractions: bool = False) -> Reading:
    """`trades/lr=0.1/seed2/epoch-035` has the labels lr, seed and epoch, and the folder `trades`.

    A fraction after the clock, as in `epoch=40-pgd=0.45`, is a metric unless `keeps_fractions` says otherwise.
    """
    if is_on_a_hub(name):
        return Reading({}, "", name, False, False, False)
    labels: Labels = {}

    def take(pattern: re.Pattern[str], text: str, label: str | None = None) -> str:
        """Move the matches into `labels`. One for a label that is taken stays in the text."""
        for match in reversed([*pattern.finditer(text)]):
            key, group = label or label_key(match[1]), match.lastindex or 0
            if key not in labels and len(labels) < 16:
                labels[key] = label_value(re.sub(r"^(\d+)k$", r"\g<1>000", match[group]))
                text = f"{text[: match.start(group if label else 0)]} {text[match.end() :]}"
        return text

    folder, _, stem = MODEL_SUFFIXES.sub("", name).rpartition("/")
    stem = METRIC.sub(" ", stem)
    if not keeps_fractions and (clock := CLOCK.search(stem) or NUMBERED_CHECKPOINT.search(stem) or NUMBER.search(stem)):
        stem = stem[: clock.end()] + FRACTION.sub(lambda match: match[1] or " ", stem[clock.end() :])
    stem = take(REPEAT, take(CLOCK, stem))
    is_numbered = bool(labels)
    # Above files that count epochs, a step is a setting, such as an attack's.
    folder, stem = take(REPEAT, folder if "epoch" in labels else take(CLOCK, folder)), take(PAIR, stem)
    folder = take(PAIR, folder)
    if labels.keys().isdisjoint(CLOCKS):
        stem = take(NUMBER, take(NUMBERED_CHECKPOINT, stem, "checkpoint"), "checkpoint")
        is_numbered |= "checkpoint" in labels
        if not (BEST.search(stem) or LAST.search(stem) or _words(stem)):
            folder = take(NUMBERED_CHECKPOINT, folder, "checkpoint")
    if is_numbered or BEST.search(stem) or LAST.search(stem):  # else the folder's number might as well be a step
        folder = take(NUMBERED_FOLDER, folder, "seed")
    # As in `best/model.pt`.
    above, _, holder = folder.rpartition("/")
    if not _words(stem) and (BEST.fullmatch(_words(holder)) or LAST.fullmatch(_words(holder))):
        folder, stem = above, holder
    is_best, words = bool(BEST.search(stem)), _words(BEST.sub(" ", LAST.sub(" ", stem)))
    return Reading(labels, _words(folder), words, is_numbered, is_best, not is_best and bool(LAST.search(stem)))


def label_key(text: str) -> str:
    """The one spelling of a clock or a seed. Any other key stays as it is."""
    key = SPELLINGS.get(text.lower(), text.lower())
    return key if key in (*CLOCKS, *REPEATS) else text


def _words(text: str) -> str:
    parts = (re.sub(r"[-_,.]* [-_,. ]*", " ", WORDLESS.sub(" ", part)).strip("-_,. ") for part in text.split("/"))
    return "/".join(filter(None, parts))


def read_labels(path: Path, names: Sequence[str]) -> dict[str, Labels]:
    """A JSON object of labels by checkpoint name."""
    try:
        labels = labels_for(given := json.loads(path.read_bytes()), names)
    except (ValueError, RecursionError, FlatnessError) as error:
        reason = error.detail if isinstance(error, FlatnessError) else f"{error}."
        raise FlatnessError(
            "invalid_request", f'{path} must be JSON like {{"name": {{"lr": 0.1}}}}. {reason}'
        ) from None
    for name in {*(given or ())} - {*names}:
        raise FlatnessError(
            "invalid_request", f"{path} labels {name!r}, which is not a checkpoint. {nearest(name, names)}"
        )
    return labels


def labels_for(given: object, names: Sequence[str]) -> dict[str, Labels]:
    """Each checkpoint's own, from a user's labels by name."""
    try:
        labels = TypeAdapter(dict[str, StudyLabels]).validate_python({} if given is None else given)
    except ValidationError as error:
        raise invalid_request(error.errors()) from None
    return {name: labels.get(name, {}) for name in names}
