"""What the benchmarks run on, and how they print."""

import argparse
import json
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import Any, TypeVar

import torch

from examples.network import FOLDER, export

Value = TypeVar("Value")

TEST_DATA = FOLDER / "fashion-mnist" / "test.npz"


@dataclass
class Case:
    name: str
    checkpoint: Path
    data: Path
    epsilon: float
    examples: int
    known: dict[str, Any] = field(default_factory=dict)  # the rest of its entry: the protocol's values, or bounds

    @property
    def options(self) -> dict[str, Any]:
        return {"epsilon": self.epsilon, "examples": self.examples}


def parser_with_cases(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--cases", type=Path, help="a JSON file of cases; by default, the project's example")
    parser.add_argument("--only", nargs="+", help="the names of the cases to run")
    return parser


def cases_of(options: argparse.Namespace, scratch: Path) -> list[Case]:
    if options.cases is None:
        return [Case("example", export(100, scratch), TEST_DATA, 0.1, 512)]
    cases = []
    for name, entry in json.loads(options.cases.read_text()).items():
        files = [(options.cases.parent / entry.pop(key)).absolute() for key in ("checkpoint", "data")]
        cases.append(
            Case(name, files[0], files[1], float(Fraction(entry.pop("epsilon"))), entry.pop("examples"), entry)
        )
    return [case for case in cases if not options.only or case.name in options.only]


def save_scripted(model: torch.nn.Module, path: Path) -> Path:
    with warnings.catch_warnings(action="ignore"):
        torch.jit.script(model.eval()).save(path)
    return path


def timed(work: Callable[..., Value], *args: Any, **options: Any) -> tuple[Value, float]:
    started = time.perf_counter()
    return work(*args, **options), time.perf_counter() - started


def heading(*columns: str) -> None:
    row(columns)
    row(["---"] * len(columns))


def row(cells: Iterable[object]) -> None:
    """Of a Markdown table."""
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
