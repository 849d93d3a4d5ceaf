"""Does flatness go with robust loss and the robust generalisation gap, as Stutz, Hein and Schiele (2021) found?

Trains five methods with several seeds, studies their checkpoints, and writes figures and tables. Runs that are
finished are not trained again.
"""

import argparse
import math
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import pandas  # noqa: F401  `to_pandas` needs it, so fail before the training if it is missing
import torch
from safetensors.torch import save_file

import flatness
from examples import methods
from examples.network import FOLDER, SmallNetwork
from examples.train import EPSILON, TRAIN_DATA, batches, stepped_sgd, train
from flatness.schema.studies import StudyResult

# The slowest come first, so that the processes end together.
METHODS: dict[str, methods.Method] = {
    "trades": methods.trades,
    "awp": methods.awp,
    "plain": methods.plain,
    "label-smoothing": methods.label_smoothing,
}
CHECKPOINTS = 5
SHOWN = ("robust_loss", "robust_loss_gap", "robust_error", "average_flatness", "worst_flatness")


def trained(folder: Path, epochs: int, run: tuple[str, int]) -> list[Path]:
    """One run's checkpoints. A plain run also gives those of weight averaging, which only watches it."""
    method, seed = run
    names = [method, "averaging"] if method == "plain" else [method]
    kept = sorted({math.ceil(epochs * part / CHECKPOINTS) for part in range(1, CHECKPOINTS + 1)})
    files = {(name, at): folder / name / f"seed{seed}/epoch-{at:03}.safetensors" for name, at in product(names, kept)}
    if not all(file.exists() for file in files.values()):
        torch.manual_seed(seed)
        network = SmallNetwork()
        schedule = stepped_sgd(network, [math.ceil(epochs * share) for share in (0.25, 0.8)])
        average = methods.WeightAverage(network, schedule.optimizer) if method == "plain" else None
        for epoch in train(network, schedule, epochs, EPSILON, METHODS[method]):
            if epoch in kept:
                networks = [network, average.network(batches(), EPSILON)] if average else [network]
                for name, each in zip(names, networks, strict=True):
                    files[name, epoch].parent.mkdir(parents=True, exist_ok=True)
                    save_file(each.state_dict(), files[name, epoch])
        print(f"Trained {' and '.join(names)}, seed {seed}.", flush=True)
    return [*files.values()]


def report(study: StudyResult, folder: Path) -> None:
    # The paper's figure has a point for each model: here, for each run's last checkpoint.
    last = {run.last for run in study.runs}
    models = flatness.study(
        {e.name: (e.test, e.train) for e in study.checkpoints if e.name in last and e.test and e.train}
    )
    flatness.plot(models, folder / "models.png").savefig(folder / "models.pdf")
    flatness.plot(study, folder / "epochs.png")
    (folder / "checkpoints.csv").write_text(study.to_csv(), "utf-8", newline="")
    (folder / "methods.tex").write_text(study.to_latex(), "utf-8")

    tables = {
        "Means over seeds": study.to_pandas("methods").filter(
            ["name", "best_robust_loss", *(f"last_{figure}" for figure in SHOWN)]
        ),
        "Correlations across the last checkpoints": models.to_pandas("correlations"),
        "Correlations across all checkpoints": study.to_pandas("correlations"),
    }
    print(study)
    for title, table in tables.items():
        print(f"\n{title}:", table.round(3).to_string(index=False), sep="\n")
    print(f"\nThe figures and the tables are in {folder}.")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/reproduction"), help="for all that is written")
    parser.add_argument("--epochs", type=int, default=100, help="of each run")
    parser.add_argument("--seeds", type=int, default=3, help="runs of each method")
    parser.add_argument("--examples", type=int, default=1000, help="test examples, and as many training examples")
    options = parser.parse_args(arguments)

    # So small a network trains faster in a process for each core than with a thread for each.
    with ProcessPoolExecutor(torch.get_num_threads(), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        training = partial(trained, options.folder / f"{options.epochs}-epochs", options.epochs)
        files = [file for run in pool.map(training, product(METHODS, range(options.seeds))) for file in run]

    print(f"Measuring {len(files)} checkpoints.", flush=True)
    study = flatness.study(
        files,
        FOLDER / "fashion-mnist/test.npz",
        train_data=TRAIN_DATA,
        architecture="examples.network:SmallNetwork",
        epsilon=EPSILON,
        examples=options.examples,
    )
    report(study, options.folder)


if __name__ == "__main__":
    main()
