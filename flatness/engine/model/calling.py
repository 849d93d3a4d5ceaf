"""A model as it was uploaded, called in the one way that the measures expect: images in, logits out."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatness.engine.graph.recording import record
from flatness.engine.model import exports, torchscript
from flatness.engine.model.batches import Batches, NoScores, filled, find_batches
from flatness.engine.model.mending import Mending
from flatness.engine.model.outputs import are_probabilities, choose_output, named_outputs, score_tables
from flatness.engine.model.scores import Reading, Scores
from flatness.errors import FlatnessError, is_out_of_memory, last_line
from flatness.schema.settings import NORMALIZATIONS, Normalization, Options


@dataclass(frozen=True)
class Call:
    module: nn.Module
    normalization: Normalization | None = None
    temperature: float = 1.0
    batches: Batches = field(default_factory=Batches)
    output: str = "0"
    reading: Reading = Reading.AS_GIVEN
    takes_log: bool = False  # of probabilities whose logits are out of reach
    classes: int = 0  # that the model scores
    adjustments: tuple[str, ...] = ()
    mends: bool = True

    def __call__(self, images: Tensor) -> Tensor:
        scores = torch.cat([self._scores(part) for part in self.batches.of(images)])[: len(images)]
        if self.takes_log:
            scores = scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        elif scores.shape[1] == 1:  # one score for two classes is the log-odds of the second
            scores = torch.cat([torch.zeros_like(scores), scores], 1)
        return scores if self.temperature == 1 else scores / self.temperature

    def outputs(self, batch: Tensor) -> dict[str, Tensor]:
        scripts = torchscript.calling() if self._has_scripts else nullcontext()
        with scripts, _plain_kernels(), Mending(batch.device) if self.mends else nullcontext():
            # The model gets its own copy, which it may overwrite.
            if self.normalization:
                mean, std = normalization_tensors(self.normalization, batch)
                inputs = (batch - mean) / std
            else:
                inputs = batch.clone()
            args, kwargs = self._arguments(inputs.contiguous())
            return named_outputs(self.module(*args, **kwargs))

    def tables(self, batch: Tensor) -> dict[str, Tensor]:
        """Each output that could be the scores, as the model gives it."""
        return score_tables(self.outputs(batch), len(batch))

    def recorded(self, batch: Tensor) -> Scores:
        return Scores(record(self.tables, batch, keeps_values=True))

    def _scores(self, batch: Tensor) -> Tensor:
        if self.reading is Reading.AS_GIVEN:
            return self.tables(batch)[self.output]
        return self.recorded(batch).read(self.output, self.reading)

    def _arguments(self, images: Tensor) -> tuple[Any, Any]:
        if as_exported := exports.arguments(self.module, images):
            return as_exported
        return ((), {self._keyword: images}) if self._keyword else ((images,), {})

    @cached_property
    def _keyword(self) -> str | None:
        """Of the images, if the model takes them only by name."""
        with suppress(ValueError, StopIteration):  # a script has no signature
            first = next(iter(inspect.signature(self.module.forward).parameters.values()))
            return first.name if first.kind is first.KEYWORD_ONLY else None
        return None

    @cached_property
    def _has_scripts(self) -> bool:
        return any(map(torchscript.is_script, self.module.modules()))


@torch.no_grad()
def find_call(module: nn.Module, images: Tensor, classes: int, options: Options) -> Call:
    """By trying the model on `images`. `classes` is how many the dataset has."""
    normalization_tensors(options.normalize, images)
    call = Call(module, options.normalize, options.temperature)
    call = replace(call, batches=batches_of(call, images))
    scores, adjustments = call.recorded(call.batches.of(images)[0]), call.batches.adjustments
    tables = {name: scores.read(name, Reading.UNSQUASHED) for name in scores.tables}
    output = choose_output(tables, classes, options.output)
    if len(tables) > 1:
        adjustments.append(f"The class scores are the output '{output}'.")
    reading = scores.reading_of(output)
    takes_log = reading in (Reading.AS_GIVEN, Reading.UNSQUASHED) and are_probabilities(tables[output])
    if takes_log or reading is Reading.LOGARITHM:
        adjustments.append("The final softmax or sigmoid was undone by taking the logarithm of the output.")
    elif reading is not Reading.AS_GIVEN:
        adjustments.append("The final softmax or sigmoid was undone.")
    scored = max(tables[output].shape[1], 2)
    return replace(
        call, output=output, reading=reading, takes_log=takes_log, classes=scored, adjustments=tuple(adjustments)
    )


def batches_of(call: Call, images: Tensor) -> Batches:
    """The sizes that the model takes. Refuses one that gives scores for none."""

    def failure(size: int) -> Exception | None:
        try:
            outputs = call.outputs(filled(images[:size], size))
        except Exception as error:  # the model's own code may raise anything
            if is_out_of_memory(error):
                raise
            return error
        return None if score_tables(outputs, size) else NoScores([len(each) for each in outputs.values() if each.ndim])

    found = find_batches(failure, exports.declared_batches(call.module), images[0].numel())
    if isinstance(found, Batches):
        return found
    if isinstance(found, NoScores):
        raise FlatnessError(
            "no_class_scores",
            "No output of the model is a float tensor with a row of class scores per image. "
            "Export the model that returns the logits, before any argmax or top-k.",
        )
    raise FlatnessError(
        "model_failed",
        f"The model fails on float32 images of shape N×{'×'.join(map(str, images.shape[1:]))} "
        f"({last_line(found)}). It must take one such tensor, in [0, 1]. Check the dataset's size and channels."
        + " For a colour model, grey images need `channels` (--channels 3)."
        * (images.shape[1] == 1),
    ) from found


def normalization_tensors(normalization: Normalization | None, images: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and std, shaped to apply to `images`."""
    mean, std = (images.new_tensor(values).view(-1, 1, 1) for _, values in normalization or NORMALIZATIONS["none"])
    if not {len(mean), len(std)} <= {1, images.shape[1]}:
        raise FlatnessError(
            "invalid_request",
            f"normalize: There are {len(mean)} means and {len(std)} stds, but the images have {images.shape[1]} "
            "channels. Give one value, or one per channel.",
        )
    return mean, std


@contextmanager
def _plain_kernels() -> Iterator[None]:
    """Fused attention has no second derivative, and cuDNN's recurrent layers have no gradient in evaluation mode."""
    before = torch.backends.cudnn.enabled, torch.backends.mha.get_fastpath_enabled()
    torch.backends.cudnn.enabled = False
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = before[0]
        torch.backends.mha.set_fastpath_enabled(before[1])
