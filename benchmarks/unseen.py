"""Train a pre-activation ResNet and a vision transformer, and write a cases file for them with the protocol's values.

python -m benchmarks.unseen FOLDER [--seed N]
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

from benchmarks.architectures import VisionTransformer, pre_activation_resnet
from benchmarks.cases import TEST_DATA, Case, save_scripted
from benchmarks.protocol import Protocol, load
from benchmarks.speed import protocol_on
from examples.train import EPSILON, train

EPOCHS, EXAMPLES, GROUP, SWEEPS = 25, 256, 16, 8


def precise_average(case: Case) -> dict[str, float]:
    """The protocol's attack under many more draws: one for each few examples."""
    model, images, labels = load(str(case.checkpoint), str(case.data), case.examples)
    groups = [
        Protocol(model, *group, case.epsilon) for group in zip(images.split(GROUP), labels.split(GROUP), strict=True)
    ]
    losses = np.array([[group.average(0.5) for _ in range(SWEEPS)] for group in groups])
    error = np.sqrt(losses.var(1, ddof=1).mean() / losses.size)
    return {"precise_average_loss": losses.mean(), "precise_average_loss_standard_error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=1)
    options, entries = parser.parse_args(), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, build in (("pre-activation-resnet", pre_activation_resnet), ("vision-transformer", VisionTransformer)):
        torch.manual_seed(options.seed)
        model = build()
        optimiser = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.05)
        list(train(model, torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS), EPOCHS))
        case = Case(name, save_scripted(model, options.folder / f"{name}.pt"), TEST_DATA, EPSILON, EXAMPLES)
        values = protocol_on(case, None, "cpu", repeats=10)[0] | precise_average(case)
        entries[name] = {"checkpoint": f"{name}.pt", "data": str(TEST_DATA), **case.options, "protocol": values}
    (options.folder / "cases.json").write_text(json.dumps(entries, indent=2))


if __name__ == "__main__":
    main()
