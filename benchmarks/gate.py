"""The default gate on retraining: how often another seed of a recipe passes, and whether real harm is caught."""

import argparse
import itertools
import os
import random
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import flatness
from benchmarks.cases import TEST_DATA, heading, row
from examples.network import Network
from examples.train import EPSILON, stepped_sgd, train
from flatness.schema.checks import Comparison

RECIPES = {"defended": EPSILON, "undefended": 0.0}  # the ε that each trains against
SEEDS, EPOCHS = 10, 15
LEAST_RECALL = 0.4  # below this, seeds differ by more than half of it


def trained(epsilon: float, seed: int, file: Path) -> Path:
    if not file.exists():
        torch.manual_seed(seed)
        network = Network()
        list(train(network, stepped_sgd(network, [11]), EPOCHS, epsilon))
        torch.jit.script(network.eval()).save(file)
    return file


def with_half_a_class(model: Any, seed: int) -> Any:
    """One bias is lowered until its class has lost half of its recall. Each seed takes another class."""
    data = np.load(TEST_DATA)
    for label in np.roll(range(10), -seed):
        logits = model(torch.from_numpy(data["x"][data["y"] == label]) / 255).detach()
        if (right := logits.argmax(1) == label).float().mean() >= LEAST_RECALL:
            break
    model.head.bias.data[label] += logits.topk(2).values.diff()[right].median()
    return model


def pruned(model: nn.Module, seed: int) -> nn.Module:
    """Without the smallest 80% of each layer's weights."""
    for weight in (each.data for each in model.parameters() if each.ndim > 1):
        weight[weight.abs() < weight.abs().quantile(0.8)] = 0
    return model


def tally(checks: Iterable[Comparison]) -> list[str]:
    counts = Counter(check.verdict for check in checks)
    return [str(counts[verdict]) for verdict in ("passed", "undecided", "regressed")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=Path, default=Path("build/seeds"), help="where the trained models are kept")
    parser.add_argument("--pair", nargs=4, action="append", default=[], metavar=("BEST", "LAST", "DATA", "EPSILON"))
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    models = {
        recipe: [trained(epsilon, seed, options.models / f"{recipe}-{seed}.pt") for seed in range(SEEDS)]
        for recipe, epsilon in RECIPES.items()
    }
    heading("Baseline", "Candidate", "Passed", "Undecided", "Regressed")
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("FLATNESS_CACHE_DIR", cache)
        for recipe, files in models.items():
            _recipe(recipe, files, models["undefended"])
        for best, last, data, epsilon in options.pair:
            checks = (flatness.check(last, data, baseline=best, epsilon=epsilon, seed=seed) for seed in range(20))
            row([best, last, *tally(checks)])


def _saved(harm: Callable[[Any, int], Any], file: Path, seed: int) -> Path:
    """As a file, which is measured once for all checks."""
    if not (harmed := file.with_stem(f"{file.stem}-{harm.__name__}")).exists():
        harm(torch.jit.load(file), seed).save(harmed)
    return harmed


def _recipe(recipe: str, files: list[Path], undefended: list[Path]) -> None:
    def check(model: Any, baseline: list[Path]) -> Comparison:
        return flatness.check(model, TEST_DATA, baseline=[*baseline], epsilon=RECIPES[recipe] or "auto")

    orders = [random.Random(seed).sample(files, SEEDS) for seed in range(100)]
    row([f"one {recipe}", "another seed", *tally(check(a, [b]) for a, b in itertools.permutations(files, 2))])
    row([f"four {recipe}", "another seed", *tally(check(order[0], order[1:5]) for order in orders)])
    harms = {"half a class's recall lost": with_half_a_class, "80% pruned": pruned}
    harmed = {name: {file: _saved(harm, file, seed) for seed, file in enumerate(files)} for name, harm in harms.items()}
    if RECIPES[recipe]:
        harmed["the defence off"] = dict(zip(files, undefended, strict=True))
    for name, candidates in harmed.items():
        row([f"one {recipe}", name, *tally(check(candidates[file], [file]) for file in files)])
        row([f"four {recipe}", name, *tally(check(candidates[o[0]], o[1:5]) for o in orders[:20])])


if __name__ == "__main__":
    main()
