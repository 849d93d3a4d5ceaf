"""A model as it was uploaded, called in the one way that the measures expect: images in, logits out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from flatness.engine.graph.lowered import is_step
from flatness.engine.graph.recording import Recording, record
from flatness.engine.graph.roles import constant_weights, normalisation_inputs, uses_batch_statistics
from flatness.engine.model.layers import Layers
from flatness.engine.model.mending import Mending
from flatness.engine.model.outputs import are_probabilities, choose_output, named_outputs, score_tables
from flatness.errors import FlatnessError, is_out_of_memory, last_line
from flatness.schema.settings import NORMALIZATIONS, Options

# Tracing and `torch.export` can fix the batch size in a model's code. These are the sizes that people export with.
FIXED_BATCHES = (1, 2, 4, 8, 16, 32, 64, 3, 5, 6, 7, 10, 12, 20, 24, 25, 48, 50, 100, 128, 256)


class Classifier:
    """`images` are some examples to try the model on, and `classes` is how many the dataset has."""

    def __init__(self, module: nn.Module, images: Tensor, classes: int, options: Options) -> None:
        self.device = images.device
        self.adjustments: list[str] = []
        self._shared = _shared_parameters(module)
        if any(group[0].dtype != torch.float32 for group in self._shared.values()):
            self.adjustments.append("The weights were converted to float32.")
        self._module = module.to(self.device, torch.float32)
        self._normalization = options.normalize and normalization_tensors(options, images)
        self._fixed_batch = self._find_fixed_batch(images)
        self._output, self._takes_log = self._find_scores(images, classes, options.output)
        self._find_layers(images[:2])

    def __call__(self, images: Tensor) -> Tensor:
        """Logits under the weights that were last `loaded`."""
        scores = torch.cat([self._tables(part)[self._output] for part in self._batches(images)])[: len(images)]
        if self._takes_log:
            return scores.clamp_min(torch.finfo(scores.dtype).tiny).log()
        # One score for two classes is the log-odds of the second.
        return torch.cat([torch.zeros_like(scores), scores], 1) if scores.shape[1] == 1 else scores

    @contextmanager
    def loaded(self, weights: Tensor) -> Iterator[None]:
        self._live_weights.copy_(weights)
        try:
            yield
        finally:
            self._live_weights.copy_(self.weights)

    def weight_gradient(self, gradients: Sequence[Tensor]) -> Tensor:
        """The gradients for `parameters` as one vector. Those of a shared weight add up."""
        remaining = iter(gradients)
        layers = (torch.stack([next(remaining) for _ in self._shared[name]]).sum(0) for name in self.layers.names)
        return torch.cat([self.weights[:0], *(layer.flatten() for layer in layers)])

    def recorded(self, images: Tensor) -> Recording:
        """The graph for a batch like `images`. Its inputs are the images, and then the layers."""
        return self._record(images, self.layers.names)

    def _record(self, images: Tensor, names: Sequence[str]) -> Recording:
        inputs = [parameter for name in names for parameter in self._shared[name]]
        # cuDNN's batch norm would not be recognised. Asking for gradients avoids kernels that have none.
        with _without_cudnn(), torch.enable_grad():
            recording = record(lambda images, *_: self(images), images.contiguous().detach().requires_grad_(), *inputs)
        remaining = iter(recording.graph.find_nodes(op="placeholder")[1:])
        for name in names:
            first, *twins = (next(remaining) for _ in self._shared[name])
            for twin in twins:
                twin.replace_all_uses_with(first)
                recording.graph.erase_node(twin)
        return recording

    def _batches(self, images: Tensor) -> Sequence[Tensor]:
        if self._fixed_batch is None:
            return [images]
        return [filled(part, self._fixed_batch) for part in images.split(self._fixed_batch)]

    def _tables(self, images: Tensor, *, mended: bool = True) -> dict[str, Tensor]:
        with torch.jit.optimized_execution(False), sdpa_kernel(SDPBackend.MATH), Mending() as mending:
            # The model gets its own copy, which it may overwrite.
            inputs = (
                (images - self._normalization[0]) / self._normalization[1] if self._normalization else images.clone()
            )
            outputs = named_outputs(self._module(inputs.contiguous()))
        if mended:
            outputs = {name: mending.logits_behind(tensor) for name, tensor in outputs.items()}
        return score_tables(outputs, len(images))

    @torch.no_grad()
    def _find_fixed_batch(self, images: Tensor) -> int | None:
        def failure(size: int) -> Exception | None:
            try:
                return None if self._tables(filled(images[:size], size)) else LookupError()
            except Exception as error:  # the model's own code may raise anything
                if is_out_of_memory(error):
                    raise
                return error

        error = failure(2) or failure(3)
        if error is None:
            return None
        for size in FIXED_BATCHES:
            if not failure(size):
                self.adjustments.append(f"The model takes only batches of {size}, so it got those.")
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

    @torch.no_grad()
    def _find_scores(self, images: Tensor, classes: int, asked: str | None) -> tuple[str, bool]:
        batch = self._batches(images)[0]
        tables = self._tables(batch)
        output = choose_output(tables, classes, asked)
        if len(tables) > 1:
            self.adjustments.append(f"The class scores are the output '{output}'.")
        takes_log = are_probabilities(tables[output])
        if takes_log or not torch.equal(tables[output], self._tables(batch, mended=False)[output]):
            self.adjustments.append("The final softmax or sigmoid was undone.")
        return output, takes_log

    def _find_layers(self, images: Tensor) -> None:
        names = list(self._shared)
        graph = self.outline = self._record(images, names).graph
        inputs = dict(zip(names, graph.find_nodes(op="placeholder")[1:], strict=True))
        normalising = normalisation_inputs(graph)
        moved = [name for name in names if inputs[name] not in normalising]
        self.fixed_layers = [name for name in names if inputs[name] in normalising]
        self.layers = Layers(moved, [self._shared[name][0].shape for name in moved])
        self.weights = torch.cat([images.new_zeros(0), *(self._shared[name][0].detach().flatten() for name in moved)])
        self.parameters = [parameter for name in moved for parameter in self._shared[name]]
        # Tracing a function, or freezing, turns weights into constants. A fixed filter or two are not weights.
        in_use = sum(inputs[name].meta["like"].numel() for name in moved if inputs[name].users)
        self.is_frozen = constant_weights(graph) >= in_use / 10
        self.uses_batch_statistics = uses_batch_statistics(graph)
        if any(is_step(node) for node in graph.nodes):
            self.adjustments.append("Gradients pass straight through the model's rounding.")
        self._live_weights = self.weights.clone()
        for name, view in zip(moved, self.layers.split(self._live_weights), strict=True):
            for parameter in self._shared[name]:
                parameter.data = view
        for name, group in self._shared.items():
            for parameter in group:
                parameter.requires_grad_(name in moved)


def normalization_tensors(options: Options, images: Tensor) -> tuple[Tensor, Tensor]:
    """The request's mean and std, shaped to apply to `images`."""
    mean, std = (images.new_tensor(values).view(-1, 1, 1) for _, values in options.normalize or NORMALIZATIONS["none"])
    if not {len(mean), len(std)} <= {1, images.shape[1]}:
        raise FlatnessError(
            "invalid_request",
            f"normalize: There are {len(mean)} means and {len(std)} stds, but the images have {images.shape[1]} "
            "channels. Give one value, or one per channel.",
        )
    return mean, std


@contextmanager
def _without_cudnn() -> Iterator[None]:
    before, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = before


def filled(batch: Tensor, size: int) -> Tensor:
    """`batch`, made up to `size` rows with copies of its first."""
    return batch if len(batch) == size else torch.cat([batch, batch[:1].expand(size - len(batch), *batch.shape[1:])])


def _shared_parameters(module: nn.Module) -> dict[str, list[Tensor]]:
    """Each layer's tensors: more than one where a file gives tied weights as several views of one storage."""
    groups: dict[object, tuple[str, list[Tensor]]] = {}
    for name, parameter in module.named_parameters():
        if parameter.is_floating_point() and parameter.numel():
            groups.setdefault((parameter.data_ptr(), parameter.shape), (name, []))[1].append(parameter)
    return dict(groups.values())
