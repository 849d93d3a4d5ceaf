"""The API's messages, for a person who has a form before them and no terminal."""

import re

from flatness.schema.checks import BY_CLASS, Policy
from flatness.schema.figures import FIGURES
from flatness.schema.service import DatasetUpload, LandscapeRequest, StudyRequest

LABELS = {
    "allow_chance": "The model may be untrained",
    "normalize": "Normalise",
    "held_out": "Take the last examples",
    "auto_epsilon": "Lower ε until it is usable",
    "epsilons": "Further epsilons",
    "monte_carlo_error": "Monte Carlo error",
    "max_sweeps": "Most sweeps",
    "replace": "Replace other images of this name",
    "keeps_fitted": "Keep arrays that fit",
    "keep_points": "Keep the points",
    "train_dataset": "Training data",
    **{name: figure.title for name, figure in FIGURES.items()},
    **{name: f"{FIGURES[whole].title} of a class" for name, whole in BY_CLASS.items()},
}
FIELDS = {
    *LABELS,
    *(name for model in (StudyRequest, LandscapeRequest, DatasetUpload, Policy) for name in model.model_fields),
}
# Advice that names a command or an endpoint, and what the pages offer in its place.
ADVICE = {
    r" ?\((?:--|POST |PUT |FLATNESS_)[^)]*\)": "",
    r",? the (server|worker)'s FLATNESS_\w+": r", which is the \1's limit",
    r"Upload it with POST [^.]*\.": "Upload it again.",
    r"Upload one with POST [^.]*\.": "Upload one under Datasets.",
    r"Upload it to a server with `flatness datasets upload (\S+).*": r"Upload it under Datasets, with the name \1.",
    r"Submit the job again with `keep_points`": "Run the job again with `keep_points` ticked",
    r"Set it with `flatness baselines set.*": "Set it under Baselines.",
    r"Give `--baseline FILE`.*": "Choose a baseline, or set a limit under Policy.",
    r"`flatness (study|measure) --epsilon auto`.*": "A job with the Epsilon auto finds one.",
    r"Name the code that builds the model.*": "Export the model as TorchScript or with torch.export.",
    r"Give weights with `--architecture`, ONNX, TorchScript,": "Give TorchScript,",
    r": [a-z]+(?:_[a-z]+)+: ": " failed. ",
    r" \(without quotes\)": "",
    r"policy\.(limit|tolerance)s\.(\w+): ": r"The \1 of `\2`: ",
    r"labels\.(\w+): ": r"The label “\1”: ",
    r"with `replace=true`": "by ticking `replace`",
    r"`ignore_temperature = true`": "`ignore_temperature`",
    r"Start one with `flatness worker`": "Ask whoever runs this server to start one",
    r"Free some space with `flatness cleanup`": "Delete some checkpoints",
    r" Try the model with `flatness measure`, without a server\.| List them to see the ids\.": "",
    r"There is no such endpoint.*": "There is no such page.",
    r"Outside HTTP, a file with one a line": "One a line",
    r"This needs the role .*, and the token's is read_only": "You are signed in with a token that may only read",
}


def label_of(field: str) -> str:
    return LABELS.get(field) or field.replace("_", " ").capitalize()


def for_people(text: str) -> str:
    def named(match: re.Match[str]) -> str:
        """A field's place, such as `policy.limits.robust_error`, by the last of its parts that has a label."""
        known = [part for part in match[1].split(".") if part in FIELDS]
        return label_of(known[-1]) + ": " if known else match[0]

    for pattern, instead in ADVICE.items():
        text = re.sub(pattern, instead, text)
    text = re.sub(r"(?:^|(?<=[.?] ))([a-z_][\w.]*): ", named, text)
    return re.sub("`([^`]*)`", lambda match: f"“{label_of(match[1]) if match[1] in FIELDS else match[1]}”", text)
