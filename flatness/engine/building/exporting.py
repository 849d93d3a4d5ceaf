"""A module as a checkpoint that a server takes."""

import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from flatness.engine.building.built import Shape
from flatness.engine.building.canonical import write_export, write_script
from flatness.engine.building.foreign import cause, contained
from flatness.engine.building.templates import Template
from flatness.engine.graph.recording import record
from flatness.engine.model import torchscript
from flatness.engine.model.calling import Call, batches_of
from flatness.engine.model.loading import load
from flatness.engine.model.randomness import calls_to_see, reseed
from flatness.errors import FlatnessError

CPU = torch.device("cpu")
# A way to write a module, given example images.
Writer = Callable[[nn.Module, Tensor, Path], None]


def export(module: nn.Module, shape: Shape, path: Path) -> None:
    """Write a checkpoint for images of `shape`. Its bytes depend on the model and on torch's version alone.

    Each way of writing it is tried in turn, until the file gives the module's own scores.
    """
    with contained(), _silenced():
        reference = load(module, CPU).module
        sizes = _batch_sizes(reference, shape)
        failures: list[Exception] = []
        for write, checked in _ways(reference, sizes):
            try:
                write(load(module, CPU).module, _images(checked[0], shape, seed=0), path)
                _compare(reference, load(path, CPU).module, [_images(n, shape, seed=1) for n in checked])
            except OSError:
                raise
            except Exception as error:
                failures.append(error)
            else:
                return
    path.unlink(missing_ok=True)
    reason = failures[0].detail if isinstance(failures[0], FlatnessError) else cause(failures[0])
    raise FlatnessError(
        "unexportable_model",
        f"Neither torch.export nor TorchScript can write this model ({reason}), and a server runs no Python of yours. "
        "Mend that, or measure it without a server.",
    ) from failures[0]


class Exporter:
    """Exports one module again and again as it trains. New weights go into the last export, while that still fits."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._size = shape, 0
        self._template: Template | None = None

    def export(self, module: nn.Module, path: Path) -> None:
        with contained(), _silenced():
            if template := self._template:
                reference = load(module, CPU).module
                with suppress(Exception):  # the model has changed in more than its weights
                    template.take_weights(reference)
                    _compare(reference, template.module, [_images(self._size, self._shape, seed=1)])
                    template.write(path)
                    return
            self._template = None
            export(module, self._shape, path)
            with suppress(LookupError):
                template = Template(path, load(module, CPU).module)
                self._template, self._size = template, _batch_sizes(template.module, self._shape)[0]


def _ways(module: nn.Module, sizes: list[int]) -> list[tuple[Writer, list[int]]]:
    """Each with the batch sizes that it must then take."""
    if torchscript.is_script(module):
        return [(_script, sizes)]
    any_batch: list[tuple[Writer, list[int]]] = [(partial(_program, any_batch=True), sizes)] * (len(sizes) > 1)
    return [*any_batch, (_program, sizes[:1]), (_script, sizes), (_trace, sizes), (_trace, sizes[:1])]


def _batch_sizes(module: nn.Module, shape: Shape) -> list[int]:
    """Several, or the only one that the module takes."""
    with torch.no_grad():
        least, most = batches_of(Call(module), _images(2, shape, seed=0))
    sizes = [min(least + more, most or least + more) for more in (3, 2)]
    with suppress(Exception):  # a model that squeezes its features fails on one image
        sizes += [least] * bool(_scores(module, _images(least, shape, seed=0)))
    return list(dict.fromkeys(sizes))


def _program(module: nn.Module, images: Tensor, path: Path, any_batch: bool = False) -> None:
    shapes: Any = torch.export.ShapesCollection()  # which fits any signature of `forward`
    shapes[images] = {0: torch.export.Dim.DYNAMIC if any_batch else torch.export.Dim.STATIC}
    program = torch.export.export(module, (images,), dynamic_shapes=shapes, strict=False)
    for graph_module in program.graph_module.modules():
        for node in graph_module.graph.nodes if isinstance(graph_module, GraphModule) else ():
            for note in ("stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "from_node", "custom"):
                node.meta.pop(note, None)  # paths, and addresses in memory
    torch.export.save(program, saved := io.BytesIO())
    write_export(saved, path)


def _script(module: nn.Module, images: Tensor, path: Path) -> None:
    torch.jit.save(torch.jit.script(module), saved := io.BytesIO())
    write_script(saved, path)


def _trace(module: nn.Module, images: Tensor, path: Path) -> None:
    # A trace would keep only the branches that this example and these weights take.
    record(lambda images, *_: Call(module).tables(images), images, *module.parameters()).reusable()
    _script(torch.jit.trace(module, images, check_trace=False, strict=False), images, path)


def _compare(module: nn.Module, written: nn.Module, batches: list[Tensor]) -> None:
    """A model that is random must stay so: writing it may fix what it drew that once."""
    calls = [_scores(module, batches[0]) for _ in calls_to_see(CPU)]
    for images, seed in product(batches, range(len(calls))):
        expected, found = (_scores(each, images, seed) for each in (module, written))
        for own, other in zip(expected, found, strict=True):
            scale = float(own.nan_to_num(0, 0, 0).abs().max())
            if not torch.allclose(own, other, rtol=1e-3, atol=1e-4 * scale, equal_nan=True):
                raise ValueError(
                    "the written model gives other scores" + ", on another draw of its randomness" * bool(seed)
                )


@torch.no_grad()
def _scores(module: nn.Module, images: Tensor, seed: int | None = None) -> list[Tensor]:
    if seed is not None:
        reseed(seed, CPU)
    return list(Call(module).tables(images).values())


def _images(count: int, shape: Shape, seed: int) -> Tensor:
    return torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed))


@contextmanager
def _silenced() -> Iterator[None]:
    """A failed attempt logs tracebacks and prints its partial graph."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)
