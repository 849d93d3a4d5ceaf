"""A task that trains and measures in no time: tell bright images from dark ones."""

import re

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.material import ROOT

TINY = {"examples": 8, "epsilon": 0.02, "measures": "robust_loss", "precision": "float32"}
SNIPPETS = re.findall("```python\n(.*?)```", (ROOT / "docs" / "training.md").read_text(), re.DOTALL)


def examples(count=32, seed=0):
    labels, noise = torch.arange(count) % 2, torch.rand(count, 1, 2, 2, generator=torch.Generator().manual_seed(seed))
    return 0.3 + 0.3 * labels.view(-1, 1, 1, 1) + 0.1 * noise, labels


def loader(count=32, seed=0):
    return DataLoader(TensorDataset(*examples(count, seed)), 16, shuffle=True)


def classifier(scale=1.0):
    model = nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(4, 2))
    model[2].weight.data = scale * torch.tensor([[-1.0], [1.0]]).repeat(1, 4)
    model[2].bias.data = scale * torch.tensor([2.0, -2.0])
    return model


def train_one_epoch(model):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for images, labels in loader(seed=1):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimiser.step()


def scalars(folder, name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return {event.step: event.value for event in EventAccumulator(str(folder)).Reload().Scalars(name)}


def losses(study):
    return {entry.labels["epoch"]: entry.test.robust_loss.value for entry in study.checkpoints if entry.test}
