"""Labels are the model's own numbers for its classes, or the job is refused."""

import json

import numpy as np
import pytest
import torch

import flatness
from flatness.engine.probes.labels import check_labels
from flatness.inputs.classes import read_classes
from flatness.inputs.datasets.split import Names
from flatness.reports import checks, findings
from tests.inputs.forms import folders, unpacked
from tests.material import refused

CLEAN = {"measures": "robust_loss", "epsilon": 0, "normalize": "none"}


@pytest.fixture
def labels_for(tmp_path):
    """Of class folders, for a model that is always right. `places` has each folder's place among its scores."""

    def measure(places, scored, **options):
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16, scored, bias=False)).eval()
        model[1].weight.data.zero_()[[*places.values()], range(len(places))] = 9
        images = (255 * np.eye(16, dtype="u1")[: len(places)]).repeat(8, 0).reshape(-1, 1, 4, 4)
        data = unpacked(folders(images, np.repeat([*places], 8)), tmp_path / str(len([*tmp_path.iterdir()])))
        result = flatness.measure(model, data, **CLEAN, **options)
        pairs = zip(result.per_example.file, result.per_example.label, strict=True)
        return {file.partition("/")[0]: label for file, label in pairs}

    return measure


TWELVE = [*map(str, range(12))]
MEANT = {
    "a missing number": ({"0": 0, "1": 1, "3": 3}, 4, None),
    "numbers over nine": ({name: int(name) for name in TWELVE}, 12, None),
    "numbers as ImageFolder sorts them": ({name: place for place, name in enumerate(sorted(TWELVE))}, 12, None),
    "numbers from one": ({str(n + 1): n for n in range(11)}, 11, None),
    "numbers that are only names": ({"101": 0, "205": 1, "317": 2}, 3, None),
    "sorted names, and a wider head": ({"ant": 0, "bee": 1, "cat": 2}, 5, None),
    "WordNet ids": ({"n01440764": 0, "n02102040-springer": 217, "n03888257": 701}, 1000, None),
    "WordNet ids, and a head for just those": ({"n01440764": 0, "n02102040": 1, "n03888257": 2}, 3, None),
    "spellings": ({"t-shirt_top": 2, "Ankle Boot": 0}, 3, ["ankle_boot", "bag", "T-shirt/top"]),
    "capitals": ({"Cardigan": 0, "cardigan": 1}, 2, ["Cardigan, Welsh corgi", "cardigan"]),
    "synonyms": ({"Tinca_tinca": 1, "crane": 2}, 3, ["whooping crane, crane", "tench, Tinca tinca", "crane"]),
}


@pytest.mark.parametrize("kind", MEANT)
def test_class_folders_get_the_labels_that_are_meant(labels_for, kind):
    places, scored, classes = MEANT[kind]
    assert labels_for(places, scored, classes=classes) == places


def test_names_that_cannot_be_placed_are_refused(labels_for):
    places = {"ant": 0, "cat": 2, "dog": 3}
    with refused("label_order", "scores 4", "names only 3", "--classes"):
        labels_for(places, 4)
    with refused("label_order", "1 ('cat') for 2, 2 ('dog') for 1", "--classes"):
        labels_for(places | {"dog": 1}, 3)
    with refused("unknown_class", "'dog'", "Did you mean 'dogs'"):
        labels_for(places, 4, classes=["ant", "bee", "cat", "dogs"])
    with refused("class_count_mismatch", "scores 4", "names 3"):
        labels_for(places, 4, classes=[*places])


@pytest.mark.parametrize("seed", range(20))
def test_a_weak_model_is_not_taken_for_another_order_and_a_swap_is(seed):
    """Each class leans to a neighbour, as shirts do to coats, and some are never predicted."""
    generator = np.random.default_rng(seed)
    classes = int(generator.choice([3, 10, 100]))
    affinity = generator.random((classes, classes)) ** 8 * 4 / classes
    chances = (affinity + affinity.T + np.eye(classes)) * generator.random(classes) ** 2
    labels = generator.integers(0, classes, 2000)
    predictions = torch.multinomial(torch.tensor(chances)[labels], 1, generator=torch.Generator().manual_seed(seed))[
        :, 0
    ]
    check_labels(labels := torch.tensor(labels), predictions, Names())
    with refused("label_order", "class 0 for 1, 1 for 0"):
        check_labels(
            labels.where(labels > 1, 1 - labels), labels.where(torch.arange(2000) % 5 > 0, predictions), Names()
        )


LISTS = {
    "lines": "top\nankle boot\nGröße\n".encode(),
    "Notepad": "top\r\nankle boot \r\n\r\nGröße".encode("utf-16"),
    "a sheet": 'id;name\r\n1;"ankle boot"\r\n0;top\r\n2;Größe\r\n'.encode("cp1252"),
    "numbers behind": "name,id\nGröße,2\nankle boot,1\ntop,0\n".encode(),
    "one line": "top, ankle boot, Größe\n".encode("utf-8-sig"),
    "class_to_idx": json.dumps({"Größe": 2, "ankle boot": 1, "top": 0}).encode(),
    "a config": json.dumps({"id2label": {"0": "top", "1": "ankle boot", "2": "Größe"}}).encode(),
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_list_of_classes_is_read_however_it_was_saved(tmp_path, kind):
    (tmp_path / "classes").write_bytes(LISTS[kind])
    assert read_classes(tmp_path / "classes") == ["top", "ankle boot", "Größe"]


def test_results_and_reports_name_the_file_and_the_class_as_text(tmp_path, early, late, fashion):
    x, y = (part[:24] for part in fashion)
    data, classes = unpacked(folders(x, y, "{label}/[a|b]({number}).png"), tmp_path), [f"<b>{n}" for n in range(10)]
    options = {"classes": classes, "measures": "robust_loss", "epsilon": 0.1}
    picture = flatness.measure(late, data, **options).pictures[0]
    number = int(picture.file.partition("(")[2].partition(")")[0])
    assert (picture.class_name, picture.adversarial_prediction_name) == (
        classes[y[number]],
        classes[picture.adversarial_prediction],
    )
    comparison = flatness.check(late, data, baseline=early, policy={"looks": 1}, **options)
    file, name, *_ = findings.worsened_table(comparison).rows[0]
    assert name == f"<b>{file[0]}"
    assert f"| ` {file.replace('|', chr(92) + '|')} ` | ` ‹b›{file[0]} ` |" in checks.markdown(comparison, {})
