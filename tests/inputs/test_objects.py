"""Datasets and loaders of torch and of Hugging Face."""

import datasets
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, SubsetRandomSampler, TensorDataset

import flatness
from flatness.inputs.datasets.sources import open_for
from flatness.schema.settings import Settings
from tests.material import labelled_by, refused, small_cnn

NAMES = [f"thing {n}" for n in range(10)]


class Listed(Dataset):
    """As torchvision's are."""

    def __init__(self, x, y, transform=lambda image: Image.fromarray(image[0]), target_transform=int):
        self.images, self.targets, self.classes = x, y.tolist(), NAMES
        self.transform, self.target_transform, self.read = transform, target_transform, set()

    def __len__(self):
        return len(self.targets)

    def __getitem__(self, index):
        self.read.add(index)
        return self.transform(self.images[index]), self.target_transform(self.targets[index])


class Stream(IterableDataset):
    def __init__(self, x, y):
        self.examples = [{"img": image, "label": label} for image, label in zip(x, y, strict=True)]

    def __iter__(self):
        return iter(self.examples)


def tensors(x, y):
    return TensorDataset(torch.tensor(x) / 255, torch.tensor(y))


def on_the_hub(x, y):
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=NAMES))
    return datasets.Dataset.from_dict(
        {"image": [Image.fromarray(each[0]) for each in x], "label": y.tolist()}, features
    )


def with_pixel_values(batch):
    return {
        "pixel_values": [torch.tensor(np.array(each))[None] / 255 for each in batch["image"]],
        "labels": batch["label"],
    }


def doubled(x, y):
    return np.concatenate([255 - x, x]), np.concatenate([y, y])


OBJECTS = {
    "tensors": tensors,
    "Pillow's images": Listed,
    "changed targets": lambda x, y: Listed(x, 9 - y, target_transform=lambda label: 9 - label),
    "a list": lambda x, y: [*zip(x, y, strict=True)],
    "a subset": lambda x, y: Subset(Listed(*doubled(x, y)), range(40, 80)),
    "a shuffling loader": lambda x, y: DataLoader(tensors(x, y), 7, shuffle=True),
    "a sampler": lambda x, y: DataLoader(tensors(*doubled(x, y)), 7, sampler=SubsetRandomSampler(range(40, 80))),
    "its own batches": lambda x, y: DataLoader(
        Listed(x, y), 7, True, collate_fn=lambda pairs: [*zip(*pairs, strict=True)]
    ),
    "a stream": lambda x, y: DataLoader(Stream(x, y), 7),
    "Hugging Face": lambda x, y: datasets.DatasetDict(test=on_the_hub(x, y).shuffle(0), train=on_the_hub(x[:2], y[:2])),
    "with a transform": lambda x, y: on_the_hub(x, y).with_transform(with_pixel_values),
    "streaming": lambda x, y: on_the_hub(x, y).to_iterable_dataset(),
}


def sample_of(data, **options):
    split, settings = open_for(data, Settings, options)
    return split.part(settings).read().sample(settings)


@pytest.mark.parametrize("kind", OBJECTS)
def test_a_dataset_or_a_loader_is_the_same_sample_as_its_arrays(fashion, kind):
    few = fashion[0][:40], fashion[1][:40]
    first, second = (sample_of(OBJECTS[kind](*few), examples=10) for _ in range(2))
    assert (sample_of(OBJECTS[kind](*few)).sha256, first.sha256) == (sample_of(few).sha256, second.sha256)


def test_a_dataset_keeps_its_names_and_is_read_only_in_part(fashion):
    listed = Listed(*fashion, lambda image: (torch.tensor(image) / 255 - 0.5) / 0.25)
    sample = sample_of(DataLoader(listed, 32, shuffle=True), examples=16, normalize=(0.5, 0.25))
    assert (sample.sha256, sample.names.classes) == (sample_of(fashion, examples=16).sha256, NAMES)
    assert 512 <= len(listed.read) <= 512 + 16 < len(listed)
    assert sample_of(on_the_hub(fashion[0][:4], fashion[1][:4])).names.classes == NAMES


def test_what_is_no_fixed_set_of_examples_is_refused(fashion):
    shaky = Listed(fashion[0][:9], fashion[1][:9], lambda image: torch.rand(1, 28, 28))
    for data in (shaky, DataLoader(shaky, 4, collate_fn=lambda pairs: [*zip(*pairs, strict=True)])):
        with refused("invalid_images", "random transforms"):
            sample_of(data)
    with refused("not_a_dataset", "keys photo, kind"):
        sample_of([{"photo": fashion[0][0], "kind": 1}] * 3)
    with refused("not_a_dataset", "An example is a Tensor"):
        sample_of(torch.rand(4, 1, 8, 8))


def test_a_generator_of_batches_serves_several_models_as_it_does_one():
    images, labels = labelled_by(model := small_cnn(), 8)
    options = {"measures": "robust_loss", "allow_chance": True}
    alone = flatness.measure(model, zip(images.split(3), labels.split(3), strict=True), **options)
    study = flatness.study({"a": model, "b": model}, zip(images.split(3), labels.split(3), strict=True), **options)
    assert [each.test.robust_loss for each in study.checkpoints] == [alone.robust_loss] * 2
