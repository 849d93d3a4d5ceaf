"""A model as it was uploaded, called in the one way that the measures expect: images in, logits out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatness.engine.model import torchscript
from flatness.engine.model.mending import Mending
from flatness.engine.model.outputs import are_probabilities, choose_output, named_outputs, score_tables
from flatness.errors import FlatnessError, is_out_of_memory, last_line
from flatness.schema.settings import NORMALIZATIONS, Normalization, Options

# Tracing and `torch.export` can fix the batch size in a model's code. These are the sizes that people export with.
FIXED_BATCHES = (1, 2, 4, 8, 16, 32, 64, 3, 5, 6, 7, 10, 12, 20, 24, 25, 48, 50, 100, 128, 256)


@dataclass(frozen=True)
class Call:
    module: nn.Module
    normalization: Normalization | None = None
    fixed_batch: int | None = None
    output: str = "0"
    takes_log: bool = False
    classes: int = 0  # that the model scores
    adjustments: tuple[str, ...] = ()

    def __call__(self, images: Tensor) -> Tensor:
        scores = torch.cat([self.tables(part)[self.output] for part in self.batches(images)])[: len(images)]
        if self.takes_log:
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        # One score for two classes is the log-odds of the second.
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    def batches(self, images: Tensor) -> Sequence[Tensor]:
        if self.fixed_batch is None:
            return [images]
        return [filled(part, self.fixed_batch) for part in images.split(self.fixed_batch)]

    def tables(self, images: Tensor, *, unsquashed: bool = True) -> dict[str, Tensor]:
        """Each output that could be the scores."""
        scripts = torchscript.calling() if self._has_scripts else nullcontext()
        with scripts, _plain_kernels(), Mending(images.device) as mending:
            # The model gets its own copy, which it may overwrite.
            if self.normalization:
                mean, std = normalization_tensors(self.normalization, images)
                inputs = (images - mean) / std
            else:
                inputs = images.clone()
            outputs = named_outputs(self.module(inputs.contiguous()))
        if unsquashed:
            outputs = {name: mending.logits_behind(tensor) for name, tensor in outputs.items()}
        return score_tables(outputs, len(images))

    @cached_property
    def _has_scripts(self) -> bool:
        return any(map(torchscript.is_script, self.module.modules()))


@torch.no_grad()
def find_call(module: nn.Module, images: Tensor, classes: int, options: Options) -> Call:
    """By trying the model on `images`. `classes` is how many the dataset has."""
    normalization_tensors(options.normalize, images)
    call, adjustments = Call(module, options.normalize), []
    if size := _fixed_batch(call, images):
        call = replace(call, fixed_batch=size)
        adjustments.append(f"The model takes only batches of {size}, so it got those.")
    batch = call.batches(images)[0]
    tables = call.tables(batch)
    output = choose_output(tables, classes, options.output)
    if len(tables) > 1:
        adjustments.append(f"The class scores are the output '{output}'.")
    takes_log = are_probabilities(tables[output])
    if takes_log or not torch.equal(tables[output], call.tables(batch, unsquashed=False)[output]):
        adjustments.append("The final softmax or sigmoid was undone.")
    scored = max(tables[output].shape[1], 2)
    return replace(call, output=output, takes_log=takes_log, classes=scored, adjustments=tuple(adjustments))


def _fixed_batch(call: Call, images: Tensor) -> int | None:
    def failure(size: int) -> Exception | None:
        try:
            return None if call.tables(filled(images[:size], size)) else LookupError()
        except Exception as error:  # the model's own code may raise anything
            if is_out_of_memory(error):
                raise
            return error

    error = failure(2) or failure(3)
    if error is None:
        return None
    for size in FIXED_BATCHES:
        if not failure(size):
            return size
    if type(error) is LookupError:
        raise FlatnessError(
            "no_class_scores",
            "No output of the model is a float tensor with a row of class scores per image. "
            "Export the model that returns the logits, before any argmax or top-k.",
        )
    raise FlatnessError(
        "model_failed",
        f"The model fails on float32 images of shape N×{'×'.join(map(str, images.shape[1:]))} "
        f"({last_line(error)}). It must take one such tensor, in [0, 1]. Check the dataset's size and channels.",
    ) from error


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
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = before


def filled(batch: Tensor, size: int) -> Tensor:
    """`batch`, made up to `size` rows with copies of its first."""
    return batch if len(batch) == size else torch.cat([batch, batch[:1].expand(size - len(batch), *batch.shape[1:])])
