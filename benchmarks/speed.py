"""Submit-to-result against the published protocol, with the values that each finds."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import flatness
from benchmarks.cases import Case, cases_of, heading, parser_with_cases, row, timed
from flatness.schema.results import Result


def protocol_on(case: Case, script: Path | None, device: str, repeats: int) -> tuple[dict[str, Any], float]:
    """Its values, and its time for ten repeats. It has a process of its own, where nothing of ours tunes it."""
    command = [script] if script else ["-m", "benchmarks.protocol", "--device", device]
    arguments = [
        case.checkpoint,
        case.data,
        "--epsilon",
        case.epsilon,
        "--examples",
        case.examples,
        "--repeats",
        repeats,
    ]
    printed = subprocess.run([sys.executable, *map(str, [*command, *arguments])], stdout=subprocess.PIPE, check=True)
    values = json.loads(printed.stdout)
    return values, sum(values["seconds"].values()) * 10 / repeats


def compared(result: Result, protocol: dict[str, Any]) -> list[str]:
    assert result.average_flatness
    assert result.worst_flatness
    average, ours = result.average_flatness.perturbed_loss, result.average_flatness.monte_carlo_error
    name = "precise_average_loss" if "precise_average_loss" in protocol else "average_loss"
    theirs = protocol.get(f"{name}_standard_error")
    return [
        f"{result.robust_loss.value / protocol['robust_loss']:.4f}",
        f"{100 * (result.robust_error.value - protocol['robust_error']):+.1f}",
        f"{result.worst_flatness.perturbed_loss / protocol['worst_loss']:.4f}",
        f"{(average - protocol[name]) / (ours**2 + theirs**2) ** 0.5:+.1f}" if theirs else "–",
        f"{ours / protocol['average_loss_standard_error']:.2f}" if theirs else "–",
    ]


def main() -> None:
    parser = parser_with_cases(__doc__)
    parser.add_argument("--protocol", type=Path, help="another script to time as the baseline")
    parser.add_argument("--repeats", type=int, help="of the baseline. Default: 1 in 10 where a case lists its values")
    parser.add_argument("--library", action="store_true", help="call the library, with no service")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    with ExitStack() as stack:
        cases = cases_of(options, Path(stack.enter_context(tempfile.TemporaryDirectory())))
        measure: Callable[..., Result] = partial(flatness.measure, device=options.device)
        if not options.library:
            from benchmarks.cluster import Cluster

            client = stack.enter_context(Cluster(device=options.device)).serve().client
            measure = client.measure
        speeds: dict[str, list[float]] = {"float32": [], "auto": []}
        figures = ("Robust loss ×", "Robust error, pt", "Worst case ×", "Average case, SE", "Monte Carlo error ×")
        heading("Case", "Protocol, s", "float32, s", "Speed ×", "auto, s", "Speed ×", "Service, s", *figures)
        for case in cases:
            repeats = options.repeats or (1 if "protocol" in case.known else 10)
            values, baseline = protocol_on(case, options.protocol, options.device, repeats)
            # Upload the files first, so that the clock runs from the job's submission.
            data = case.data if options.library else client.datasets.upload(case.name, case.data).name
            measure(case.checkpoint, data, examples=2, epsilon=case.epsilon, allow_chance=True, normalize="none")
            cells, runs = [case.name, f"{baseline:.0f}"], {}
            for precision in speeds:
                runs[precision] = timed(measure, case.checkpoint, data, precision=precision, **case.options)
                speeds[precision].append(baseline / runs[precision][1])
                cells += [f"{runs[precision][1]:.1f}", f"{speeds[precision][-1]:.1f}"]
            result, seconds = runs["float32"]
            row([*cells, f"{seconds - result.cost.seconds:.2f}", *compared(result, case.known.get("protocol", values))])
        means = [f"**{statistics.geometric_mean(each):.1f}**" for each in speeds.values()]
        row(["Geometric mean", "", "", means[0], "", means[1], *[""] * 6])


if __name__ == "__main__":
    main()
