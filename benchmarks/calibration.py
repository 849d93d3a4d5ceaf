"""Are the error bars honest? Over many seeds and samples, how the reported errors compare with the real spread."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import flatness
from benchmarks.cases import Case, cases_of, heading, parser_with_cases, row
from flatness.schema.figures import Estimate
from flatness.schema.results import Result

FIGURES = ("clean_loss", "clean_error", "robust_loss", "robust_error", "average_flatness")


def calibrate(case: Case, seeds: int) -> list[str]:
    def measure(data: Any, seed: int, **options: Any) -> Result:
        return flatness.measure(
            case.checkpoint, data, epsilon=case.epsilon, seed=seed, measures="average_flatness", **options
        )

    arrays = np.load(case.data)
    images, labels, generator = arrays["x"][:2000], arrays["y"][:2000], np.random.default_rng(0)
    same = [measure(case.data, seed, examples=case.examples).average_flatness for seed in range(seeds)]
    values, errors = np.array([(each.value, each.monte_carlo_error) for each in same if each]).T
    # The file stands for the population, and each seed draws a new sample from it.
    truth = measure((images, labels), seeds, examples=len(labels), sweeps=2)
    draws = (generator.integers(len(labels), size=case.examples) for _ in range(seeds))
    results = [measure((images[rows], labels[rows]), seed, examples=case.examples) for seed, rows in enumerate(draws)]

    def covers(estimate: Estimate, figure: str) -> bool:
        return bool(estimate.low <= getattr(truth, figure).value <= estimate.high)

    covered = [sum(covers(getattr(result, figure), figure) for result in results) for figure in FIGURES]
    return [
        f"{np.sqrt(np.mean(errors**2)):.3f}",
        f"{values.std(ddof=1):.3f}",
        *(f"{count}/{seeds}" for count in covered),
    ]


def main() -> None:
    parser = parser_with_cases(__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    heading("Case", "Monte Carlo error", "Spread over seeds", *(f"Covers {f.replace('_', ' ')}" for f in FIGURES))
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases_of(options, Path(scratch)):
            row([case.name, *calibrate(case, options.seeds)])


if __name__ == "__main__":
    main()
