"""Beside other libraries. They come with `pip install ".[rivals]"` and `pip install --no-deps torchattacks`."""

import statistics
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import cross_entropy

import flatness
from benchmarks import defences
from benchmarks.cases import Case, cases_of, heading, parser_with_cases, row, timed
from benchmarks.protocol import BATCH, STEPS, Protocol, load
from flatness.engine.jobs.experiment import Experiment, run_experiment
from flatness.engine.measures.hessian import LARGEST_RESIDUAL, eigenvalue_steps
from flatness.engine.search.balls import ball_of
from flatness.inputs.datasets.sources import open_for
from flatness.schema.settings import Settings

STEP = 0.007 / (8 / 255)


def loaded(case: Case, examples: int | None = None) -> tuple[torch.nn.Module, torch.Tensor, torch.Tensor]:
    return load(str(case.checkpoint), str(case.data), examples or case.examples)


def attacks(cases: list[Case]) -> None:
    """One run of PGD-20 each, which is a tenth of what the protocol spends on robust loss."""
    import foolbox
    import torchattacks

    heading("Case", *(f"{name}: {what}" for name in ("flatness", "torchattacks", "Foolbox") for what in ("s", "loss")))
    for case in cases:
        model, images, labels = loaded(case)
        theirs = torchattacks.PGD(model, eps=case.epsilon, alpha=STEP * case.epsilon, steps=STEPS)
        attack, wrapped = foolbox.attacks.LinfPGD(rel_stepsize=STEP, steps=STEPS), foolbox.PyTorchModel(model, (0, 1))
        result, seconds = timed(flatness.measure, case.checkpoint, case.data, measures="robust_loss", **case.options)
        cells = [case.name, f"{seconds:.1f}", f"{result.robust_loss.value:.3f}"]
        batches = images.split(BATCH), labels.split(BATCH)
        for run in (theirs, partial(attack.run, wrapped, epsilon=case.epsilon)):
            points, seconds = timed(lambda *each: [*map(*each)], run, *batches)
            with torch.no_grad():
                cells += [
                    f"{seconds:.1f}",
                    f"{cross_entropy(torch.cat([model(batch) for batch in points]), labels):.3f}",
                ]
        row(cells)


def autoattack(cases: list[Case]) -> None:
    """A case may have a `norm`, and a `defence` such as {"Noisy": 0.1}, which gets the `rand` suite."""
    from pyautoattack import AutoAttack

    heading("Case", "AutoAttack", "Its own count", "fast", "thorough", "Verified bound", "AutoAttack, s", "fast ×")
    for case in cases:
        (model, images, labels), norm = loaded(case), case.known.get("norm", "linf")
        guards = [getattr(defences, kind)(size) for kind, size in case.known.get("defence", {}).items()]
        model = torch.nn.Sequential(*guards, model)
        suite = AutoAttack(model, eps=case.epsilon, norm=norm.title(), version="rand" if guards else "standard", seed=0)
        (points, predictions), theirs = timed(suite.run_standard_evaluation, images, labels)
        with torch.no_grad():
            rescored = torch.stack([model(points).argmax(1) != labels for _ in range(256 if guards else 1)])
        options = {"measures": "robust_loss", "precision": "float32", "norm": norm, "randomised": bool(guards)}
        measure = partial(flatness.measure, model, case.data, **options, **case.options)
        (fast, ours), thorough = timed(measure), measure(preset="thorough")
        errors = [float(each.float().mean()) for each in (rescored, predictions != labels)]
        errors += [fast.robust_error.value, thorough.robust_error.value, case.known.get("verified_error", 0)]
        row([case.name, *(f"{e:.1%}" if e else "–" for e in errors), f"{theirs:.0f}", f"{theirs / ours:.0f}"])


def largest_eigenvalue(case: Case, residual: float) -> float:
    def work(experiment: Experiment) -> float:
        steps = eigenvalue_steps(experiment.objective)
        return next(r.largest for r in steps if r.largest_residual <= residual * abs(r.largest))

    split, settings = open_for(case.data, Settings, case.options)
    return run_experiment(work, case.checkpoint, split, settings, moves_weights=True, device="cpu", on_progress=None)


def hessian(cases: list[Case]) -> None:
    """Errors are against Lanczos run to a residual of 1e-4. Our time includes loading and probing the model."""
    import pyhessian

    heading("Case", "flatness: s", "flatness: error", "PyHessian: s", "PyHessian: error")
    for case in cases:
        model, images, labels = loaded(case)
        moved = {*map(id, Protocol(model, images, labels, 0).weights)}
        for parameter in model.parameters():
            parameter.requires_grad_(id(parameter) in moved).grad = None
        torch.manual_seed(0)
        theirs, setting_up = timed(pyhessian.hessian, model, cross_entropy, data=(images, labels), cuda=False)
        (found, _), seconds = timed(theirs.eigenvalues)
        exact, (ours, our_seconds) = largest_eigenvalue(case, 1e-4), timed(largest_eigenvalue, case, LARGEST_RESIDUAL)
        errors = [f"{abs(value / exact - 1):.3%}" for value in (ours, found[0])]
        row([case.name, f"{our_seconds:.1f}", errors[0], f"{setting_up + seconds:.1f}", errors[1]])


def landscape(cases: list[Case]) -> None:
    """Ten directions of 51 points. PGD-20 from scratch is timed at every tenth point of two of them."""
    heading("Case", "flatness: s", "PGD-20 at each point: s", "Speed ×", "Loss ×: lowest", "Loss ×: mean")
    for case in cases:
        options: dict[str, Any] = case.options | {"examples": 128}
        _, ours = timed(flatness.landscape, case.checkpoint, case.data, **options)
        found = flatness.landscape(case.checkpoint, case.data, directions=2, **options)
        protocol, ratios, seconds = Protocol(*loaded(case, 128), case.epsilon), [], []
        directions = random_directions(case, 2)
        for place in range(0, 51, 10):
            losses = []
            for direction in directions:
                protocol.shift([found.steps[place] * layer for layer in direction])
                (highest, _), took = timed(protocol.attack)
                losses.append(float(highest.mean()))
                seconds.append(took)
            ratios.append(found.losses[place] / statistics.mean(losses))
        theirs = statistics.mean(seconds) * 510
        row(
            [
                case.name,
                f"{ours:.0f}",
                f"{theirs:.0f}",
                f"{theirs / ours:.1f}",
                f"{min(ratios):.3f}",
                f"{statistics.mean(ratios):.3f}",
            ]
        )


def random_directions(case: Case, count: int) -> list[list[torch.Tensor]]:
    """The very ones that a landscape with the default seed takes."""

    def work(experiment: Experiment) -> list[list[torch.Tensor]]:
        objective = experiment.objective
        ball = ball_of("layer", objective.runner.weights, objective.runner.layers, 0.5)
        return [ball.layers.split(ball.draw(objective.normals("landscape", number))) for number in range(count)]

    split, settings = open_for(case.data, Settings, case.options)
    return run_experiment(work, case.checkpoint, split, settings, moves_weights=True, device="cpu", on_progress=None)


def main() -> None:
    contests = {contest.__name__: contest for contest in (attacks, autoattack, hessian, landscape)}
    parser = parser_with_cases(__doc__)
    parser.add_argument("contest", choices=contests)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings(action="ignore"):
        cases = cases_of(options, Path(scratch))
        flatness.measure(cases[0].checkpoint, cases[0].data, examples=8, epsilon=0.01)  # imports
        contests[options.contest](cases)


if __name__ == "__main__":
    main()
