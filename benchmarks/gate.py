"""The gate's verdicts over many seeds, and what a check costs once its baseline is stored."""

import argparse
import os
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import flatness
from benchmarks.cases import TEST_DATA, heading, row, timed
from examples.network import export


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", type=Path, help="a baseline, then candidates; by default, the example's")
    parser.add_argument("--dataset", default=TEST_DATA)
    parser.add_argument("--epsilon", default="0.1")
    parser.add_argument("--examples", type=int, default=512)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    settings = {"data": options.dataset, "epsilon": options.epsilon, "examples": options.examples}
    heading("Baseline", "Candidate", "Verdicts", "Mean looks", "Check ÷ measurement")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FLATNESS_CACHE_DIR"] = scratch
        baseline, *candidates = options.models or [export(epoch, Path(scratch)) for epoch in (30, 100)]
        for model in candidates:
            checks = [flatness.check(model, baseline=baseline, seed=seed, **settings) for seed in range(options.seeds)]
            verdicts = ", ".join(f"{count} {verdict}" for verdict, count in Counter(c.verdict for c in checks).items())
            ratio = (
                timed(flatness.check, model, baseline=baseline, **settings)[1]
                / timed(flatness.measure, model, **settings)[1]
            )
            row(
                [baseline.name, model.name, verdicts, f"{statistics.mean(c.looks for c in checks):.1f}", f"{ratio:.2f}"]
            )


if __name__ == "__main__":
    main()
