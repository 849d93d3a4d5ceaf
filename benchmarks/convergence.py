"""Each preset's figures as shares of the best known, beside its speed against the published protocol."""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import flatness
from benchmarks.cases import cases_of, heading, parser_with_cases, row, timed
from benchmarks.speed import protocol_on

FIGURES = ("robust_loss", "worst_flatness", "average_flatness")


def main() -> None:
    parser = parser_with_cases(__doc__)
    parser.add_argument("--preset", default="fast")
    options, shares = parser.parse_args(), []
    columns = ("Robust loss", "Worst case", "Average case", "Its error", "Alone", "Shortfall", "Passes", "Speed ×")
    heading("Case", *columns)
    with tempfile.TemporaryDirectory() as scratch:
        for case in cases_of(options, Path(scratch)):
            files = case.checkpoint, case.data
            settings: dict[str, Any] = case.options | {"precision": "float32"}
            best = case.known.get("best")
            if best is None:
                deep = flatness.measure(*files, preset="thorough", seed=1, **case.options)
                best = {figure: getattr(deep, figure).value for figure in FIGURES}
            alone = flatness.measure(*files, preset=options.preset, measures="robust_loss", **settings).robust_loss
            result, seconds = timed(flatness.measure, *files, preset=options.preset, **settings)
            assert result.average_flatness
            found = [getattr(result, figure).value / best[figure] for figure in FIGURES]
            error = result.average_flatness.monte_carlo_error / best["average_flatness"]
            shares.append([*found, error, alone.value / best["robust_loss"], (alone.shortfall or 0) / alone.value])
            speed = protocol_on(case, None, "cpu", repeats=1)[1] / seconds
            passes = result.cost.gradient_passes_per_example
            row([case.name, *(f"{share:.3f}" for share in shares[-1]), f"{passes:.0f}", f"{speed:.1f}"])
    means = [f"**{statistics.geometric_mean(column):.3f}**" for column in zip(*(s[:5] for s in shares), strict=True)]
    row(["Geometric mean", *means[:3], "", means[4], "", "", ""])


if __name__ == "__main__":
    main()
