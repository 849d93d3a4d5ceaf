"""Train smooth and rugged models on the example's images, and write a cases file for them.

python -m benchmarks.unseen FOLDER [--seed N]
"""

import argparse
import json
from pathlib import Path

import torch

from benchmarks.architectures import VisionTransformer, pooling_network, pre_activation_resnet
from benchmarks.cases import TEST_DATA, save_scripted
from examples.train import EPSILON, train

EPOCHS, EXAMPLES = 25, 256
# With the ε to measure each at. All train at the example's, and beyond that a network with ReLUs is rugged.
MODELS = {
    "pre-activation-resnet": (pre_activation_resnet, EPSILON),
    "vision-transformer": (VisionTransformer, EPSILON),
    "pooling-network": (pooling_network, 2 * EPSILON),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=2)
    options, entries = parser.parse_args(), {}
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, (build, epsilon) in MODELS.items():
        torch.manual_seed(options.seed)
        model = build()
        optimiser = torch.optim.AdamW(model.parameters(), 2e-3, weight_decay=0.05)
        list(train(model, torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS), EPOCHS))
        save_scripted(model, options.folder / f"{name}.pt")
        entries[name] = {"checkpoint": f"{name}.pt", "data": str(TEST_DATA), "epsilon": epsilon, "examples": EXAMPLES}
    (options.folder / "cases.json").write_text(json.dumps(entries, indent=2))


if __name__ == "__main__":
    main()
