"""Commands for what a server stores."""

from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

import flatness
from flatness.cli.display import print_json, show, show_list
from flatness.cli.options import (
    AsJson,
    ImageShape,
    LabelPairs,
    Limit,
    Models,
    Server,
    exporting,
    given,
    labels_of,
    with_options_of,
    writable,
)
from flatness.decisions.gate.local import LocalBaselines
from flatness.schema.datasets import Decoding
from flatness.schema.models import Building
from flatness.subjects import Subjects, names_among

BaselineServer = Annotated[str | None, Option(metavar="URL", help="A flatness server. Default: the folder .flatness.")]
BASELINE_COLUMNS = ("name", "runs", "norm", "epsilon", "labels", "created")


def _group(name: str, text: str, columns: tuple[str, ...], *verbs: str) -> Typer:
    """`flatness NAME list`, and those of show, cancel, close and delete that are among the `verbs`."""
    group = Typer(name=name, help=text, no_args_is_help=True)

    @group.command("list", help=f"List the {name}.")
    def list_all(server: Server = None, limit: Limit = 50, as_json: AsJson = False) -> None:
        with flatness.Client(server) as client:
            show_list(islice(getattr(client, name).list(), limit), columns, as_json=as_json)

    def add(verb: str, method: str, text: str) -> None:
        @group.command(verb, help=text)
        def act(identifier: Annotated[str, Argument(metavar="ID")], server: Server = None) -> None:
            with flatness.Client(server) as client:
                if answer := getattr(getattr(client, name), method)(identifier):
                    print_json(answer)

    actions = {
        "show": ("get", "Print one as JSON."),
        "wait": ("wait", "Print one as JSON, once it has ended."),
        "cancel": ("cancel", "Stop one that has not ended."),
        "close": ("close", "Take no more checkpoints."),
        "delete": ("delete", "Delete one."),
        "revoke": ("delete", "Make one invalid."),
    }
    for verb in verbs:
        add(verb, *actions[verb])
    return group


WORK = ("show", "wait", "cancel", "delete")
checkpoints = _group("checkpoints", "Uploaded models.", ("id", "name", "size", "created"), "show", "delete")
datasets = _group("datasets", "Datasets.", ("name", "split", "examples", "classes", "shape", "created"))
jobs = _group("jobs", "Jobs.", ("id", "kind", "status", "checkpoint_name", "dataset", "created"), *WORK)
checks = _group(
    "checks", "Checks.", ("id", "status", "verdict", "checkpoint_name", "baseline", "labels", "created"), *WORK
)
studies = _group("studies", "Studies.", ("id", "name", "status", "checkpoints", "created"), *WORK, "close")
tokens = _group("tokens", "Access tokens (admin).", ("id", "name", "role", "project", "created", "revoked"), "revoke")
baselines = Typer(name="baselines", help="Named baselines, on a server or in this folder.", no_args_is_help=True)
GROUPS = (checkpoints, datasets, jobs, checks, baselines, studies, tokens)


@checkpoints.command("upload")
@with_options_of(Building)
def upload_checkpoint(file: str, shape: ImageShape = None, server: Server = None, **options: Any) -> None:
    """Upload a model, unless the server has it, and print its id."""
    with flatness.Client(server) as client:
        show(client.checkpoints.upload(file, **exporting(shape, options)).id)


@datasets.command("upload")
@with_options_of(Decoding)
def upload_dataset(
    name: str,
    file: Path,
    replace: Annotated[bool, Option("--replace", help="Replace other images under this name and split.")] = False,
    server: Server = None,
    **options: Any,
) -> None:
    """Store a file or a folder on the server under a name, which may be a built-in one."""
    with flatness.Client(server) as client:
        print_json(client.datasets.upload(name, file, replace=replace, **given(options)))


@datasets.command("fill")
@with_options_of(Decoding)
def fill_dataset(name: str, file: Path, **options: Any) -> None:
    """Keep a file or a folder as a built-in dataset on this machine, for commands without a server or the internet."""
    from flatness.inputs.datasets.sources import fill

    print_json(fill(name, file, Decoding.parse(given(options))).contents)


@datasets.command("delete")
def delete_dataset(name: str, split: str = "test", server: Server = None) -> None:
    """Delete one split."""
    with flatness.Client(server) as client:
        client.datasets.delete(name, split=split)


@jobs.command("points")
def save_points(identifier: Annotated[str, Argument(metavar="ID")], file: Path, server: Server = None) -> None:
    """Download the adversarial images and the worst ν of a job that kept them, as safetensors."""
    writable(file)
    with flatness.Client(server) as client:
        client.jobs.save_points(identifier, file)


@studies.command("add")
@with_options_of(Building)
def add_to_study(
    identifier: Annotated[str, Argument(metavar="ID")],
    file: str,
    name: Annotated[str | None, Option(help="Default: what tells its path from the others.")] = None,
    label: LabelPairs = None,
    shape: ImageShape = None,
    server: Server = None,
    **options: Any,
) -> None:
    """Add a checkpoint, or a file of `measure --json`, to an open study."""
    with flatness.Client(server) as client:
        print_json(client.studies.add(identifier, file, name, labels_of(label), **exporting(shape, options)))


@tokens.command("create")
def create_token(
    name: str,
    role: Annotated[str, Option(help="admin, user, read-only or worker.")] = "user",
    project: Annotated[str | None, Option(help="Default: your own. For a worker, every project.")] = None,
    server: Server = None,
) -> None:
    """Print a new token. It is shown this once."""
    with flatness.Client(server) as client:
        show(client.tokens.create(name, role, project).token)


def _baselines(server: str | None) -> Any:
    return flatness.Client(server).baselines if server else LocalBaselines()


@baselines.command("set")
@with_options_of(Building)
def set_baseline(
    name: str,
    models: Models,
    label: LabelPairs = None,
    epsilon: Annotated[str | None, Option(help="For the checks that give none, or auto. Later moves keep it.")] = None,
    norm: Annotated[str, Option(help="That --epsilon is for.")] = "linf",
    shape: ImageShape = None,
    server: BaselineServer = None,
    **options: Any,
) -> None:
    """Point a name at a checkpoint, or at several runs of one recipe."""
    kept, exported = {"labels": labels_of(label), "epsilon": epsilon, "norm": norm}, exporting(shape, options)
    if server:
        baseline = _baselines(server).set(name, models, **kept, **exported)
    else:
        with ExitStack() as stack:
            files = [stack.enter_context(Subjects([each], options).as_file(each, exported["shape"])) for each in models]
            baseline = LocalBaselines().set(name, [*zip(files, names_among(models), strict=True)], **kept)
    show_list([baseline], BASELINE_COLUMNS, as_json=False)


@baselines.command("list")
def list_baselines(server: BaselineServer = None, as_json: AsJson = False) -> None:
    """Where each name points now."""
    show_list(_baselines(server).list(), BASELINE_COLUMNS, as_json=as_json)


@baselines.command("history")
def baseline_history(name: str, server: BaselineServer = None, as_json: AsJson = False) -> None:
    """Where a name has pointed, newest first."""
    show_list(_baselines(server).history(name), BASELINE_COLUMNS, as_json=as_json)
