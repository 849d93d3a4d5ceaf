"""What people have on disk gives the clean figures or a refusal: on the command line, and with `--server`."""

import json
import re
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import flatness
from examples.network import trained
from flatness.cli.main import main
from tests.inputs.awkward import AS_CLEAN, IMAGES, Around, saved, traced, written
from tests.inputs.forms import archive, folders, from_macos, idx, npz, tar, unpacked
from tests.material import BRIEF, TEST_DATA, TRAIN_DATA, refused

NAMES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]
RUSSIAN = ["блуза", "брюки", "джемпер", "платье", "плащ", "сандалия", "сорочка", "спортивки", "сумка", "туфля"]
NETWORK = "--architecture=examples.network:Network"
FLATNESS = {
    "examples": 8,
    "precision": "float32",
    "epsilon": 0.02,
    "measures": "average_flatness",
    "allow_chance": True,
    "normalize": "none",
}


@pytest.fixture(params=["here", "on a server"])
def measure(request, monkeypatch, capfd):
    """The result, or the error's line."""
    if request.param == "on a server":
        service = request.getfixturevalue("service")
        for name, value in service.environment(server=service.url).items():
            monkeypatch.setenv(name, value)

    def run(model, data, *flags, **options):
        flags += tuple(
            f"--{name.replace('_', '-')}" + f"={value}" * (value is not True) for name, value in options.items()
        )
        monkeypatch.setattr(sys, "argv", ["flatness", "measure", str(model), f"--dataset={data}", "--json", *flags])
        with pytest.raises(SystemExit) as ended:
            main()
        printed = capfd.readouterr()
        return printed.err if ended.value.code else json.loads(printed.out)

    return run


def named(x, y, names=NAMES):
    return folders(x, np.array(names)[y])


def manifest(x, y):
    rows = "".join(f"{path},{NAMES[label]}\n" for path, label in zip(folders(x, y), y, strict=True))
    return folders(x, y) | {"data.csv": f"path,label\n{rows}".encode()}


EVERY = range(10)
DATA = {  # the files, the one to name, the classes in it, and whether it needs their names
    "a directory": (folders, ".", EVERY, False),
    "a tar file": (lambda x, y: {"data.tar.gz": tar(folders(x, y))}, "data.tar.gz", EVERY, False),
    "IDX files": (idx, ".", EVERY, False),
    "a ZIP from macOS": (lambda x, y: {"data.zip": from_macos(named(x, y, RUSSIAN))}, "data.zip", EVERY, False),
    "a missing class": (lambda x, y: {"data.zip": archive(folders(x, y))}, "data.zip", [*range(8), 9], False),
    "five classes": (lambda x, y: {"data.zip": archive(folders(x, y))}, "data.zip", [0, 1, 5, 7, 9], False),
    "named folders": (lambda x, y: {"data.zip": archive(named(x, y))}, "data.zip", EVERY, True),
    "a CSV file": (manifest, "data.csv", EVERY, True),
}


@pytest.mark.parametrize("kind", DATA)
def test_data_gives_the_clean_figures(measure, tmp_path, late, fashion, kind):
    write, name, classes, needs_names = DATA[kind]
    x, y = (part[:96][np.isin(fashion[1][:96], classes)] for part in fashion)
    data, options = unpacked(write(x, y), tmp_path / "files") / name, {"measures": "robust_loss", "epsilon": 0}
    if needs_names:
        assert "--classes" in measure(late, data, **options)
        (tmp_path / "classes.txt").write_text("\n".join(NAMES))
    found = measure(late, data, *[f"--classes={tmp_path / 'classes.txt'}"] * needs_names, **options)
    expected = flatness.measure(late, (x, y), **options)
    assert found["provenance"]["sample_sha256"] == expected.provenance.sample_sha256
    assert found["clean_loss"]["value"] == pytest.approx(expected.clean_loss.value, rel=1e-5)


def test_two_swapped_classes_are_named(measure, tmp_path, late, fashion):
    (tmp_path / "data.npz").write_bytes(npz(x=fashion[0], y=np.choose(fashion[1], [0, 8, 2, 3, 4, 5, 6, 7, 1, 9])))
    assert "it takes class 1 for 8, 8 for 1" in measure(late, tmp_path / "data.npz", examples=8)


def weights(prefix="", epoch=100):
    return {prefix + name: tensor for name, tensor in trained(epoch).state_dict().items()}


class Standardising(nn.Module):
    def __init__(self):
        super().__init__()
        self.network = trained(100)
        self.mean, self.std = (nn.Parameter(torch.tensor([value]), requires_grad=False) for value in (0.25, 0.5))

    def forward(self, x):
        return self.network((x - self.mean) / self.std / 2 + 0.25)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mix, self.head = nn.TransformerEncoderLayer(28, 2, 16, batch_first=True), nn.Linear(28, 10)

    def forward(self, x):
        return self.head(self.mix(x[:, 0]).mean(1))


def exporting(build, *inputs, **named):
    def write(path):
        with path.open("wb") as file:
            torch.export.save(torch.export.export(build().eval(), inputs, named), file)

    return write


def mean_of_sigmoids(net, x):
    return (net(x).sigmoid() + net(x.flip(3)).sigmoid()) / 2


CLEAN = lambda: trained(100)  # noqa: E731
MODELS = {  # how to write it, the module that it must be measured as, and its options
    **{
        kind: (AS_CLEAN[kind], CLEAN)
        for kind in ("drops a background class", "no gradient at black", "exported on a GPU")
    },
    "mean of sigmoids": (traced(mean_of_sigmoids), lambda: Around(lambda net, x: mean_of_sigmoids(net, x).log())),
    "frozen mean and std": (saved(lambda: torch.jit.script(Standardising())), CLEAN),
    "nine by keyword": (exporting(CLEAN, images=torch.rand(9, 1, 28, 28)), CLEAN),
    "exported attention": (exporting(Attending, IMAGES), Attending),
    "fused attention": (saved(torch.no_grad()(lambda: torch.jit.trace(Attending().eval(), IMAGES))), Attending),
    "data parallel": (lambda path: torch.save({"epoch": 9, "model": weights("module.")}, path), CLEAN, NETWORK),
    "Lightning": (lambda path: torch.save({"state_dict": weights("model._orig_mod.")}, path), CLEAN, NETWORK),
    "safetensors": (lambda path: save_file(weights(), path), CLEAN, NETWORK),
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    write, build, *flags = MODELS[request.param]
    return written(write, tmp_path_factory.mktemp("model")), flags, flatness.measure(build(), TEST_DATA, **FLATNESS)


def test_a_model_gives_the_clean_figures(measure, model):
    file, flags, expected = model
    found = measure(file, TEST_DATA, *flags, **FLATNESS)
    for figure in ("robust_loss", "average_flatness"):
        assert found[figure]["value"] == pytest.approx(getattr(expected, figure).value, rel=0.02)


def test_of_two_sets_of_weights_one_must_be_named(measure, tmp_path, late):
    torch.save({"model": weights(epoch=30), "ema": weights()}, file := tmp_path / "both.pth")
    assert {"'model'", "'ema'"} <= {*re.findall(r"'\w+'", measure(file, TEST_DATA, NETWORK))}
    found, expected = (
        measure(*each, **FLATNESS) for each in ((file, TEST_DATA, NETWORK, "--weights-key=ema"), (late, TEST_DATA))
    )
    assert found["clean_loss"] == pytest.approx(expected["clean_loss"], rel=1e-4)


@pytest.mark.slow
def test_the_client_exports_modules_and_weights_alike_and_sends_only_what_is_read(service, tmp_path, network, fashion):
    client, options = (
        service.client,
        BRIEF | {"epsilon": 0.1, "measures": "robust_loss", "architecture": "examples.network:Network"},
    )
    for epoch in (30, 100):
        save_file(weights(epoch=epoch), tmp_path / f"epoch-{epoch}.safetensors")
    files = sorted(tmp_path.glob("*.safetensors"))
    served, here = (doer.study(files, fashion, train_data=TRAIN_DATA, **options) for doer in (client, flatness))
    for ours, theirs in zip(served.checkpoints, here.checkpoints, strict=True):
        assert ours.robust_loss_gap == pytest.approx(theirs.robust_loss_gap, rel=1e-3)
        assert ours.held_out.provenance.sample_sha256 == theirs.held_out.provenance.sample_sha256
    assert {each.examples for each in client.datasets.list() if each.name[:5] in ("data-", "train")} >= {512, 512 + 16}
    comparison = client.check(network, fashion, baseline=files[0], policy={"looks": 1}, **options)
    assert comparison.candidate.provenance.model_sha256 == comparison.baseline.provenance.model_sha256
    with refused("invalid_request", "1×28×28", "resize"):
        client.measure(network, "fashion-mnist", resize=32)


def test_a_folder_is_uploaded_whole_and_its_names_serve_each_job(service, tmp_path, late, fashion):
    x, y = (part[:64] for part in fashion)
    dataset = service.client.datasets.upload("by name", unpacked(named(x, y), tmp_path))
    assert (dataset.examples, dataset.classes) == (64, 10)
    options = {"measures": "robust_loss", "epsilon": 0}
    found = service.client.measure(late, "by name", classes=NAMES, **options)
    assert found.provenance.sample_sha256 == flatness.measure(late, (x, y), **options).provenance.sample_sha256
