"""A model with its weights as one vector, which can be exchanged for another and recorded as inputs of a graph."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from flatness.engine.graph.poles import meets_poles
from flatness.engine.graph.recording import Recording, record
from flatness.engine.graph.roles import constant_weights, normalisation_inputs, uses_batch_statistics
from flatness.engine.graph.standardising import standardising_inputs
from flatness.engine.graph.steps import is_step
from flatness.engine.model.calling import Call
from flatness.engine.model.layers import Layers
from flatness.engine.model.loading import Loaded
from flatness.engine.model.naming import named_layers
from flatness.engine.model.randomness import calls_to_see

STRAIGHT_THROUGH = "Gradients pass straight through the model's rounding."


class Classifier:
    """`images` are two examples to record the model with. `fixed` names layers that ν must leave alone."""

    def __init__(self, loaded: Loaded, call: Call, images: Tensor, fixed: Sequence[str] = ()) -> None:
        self.call, self._shared, self.classes = call, loaded.parameters, call.classes
        self._lock = threading.RLock()
        self.is_recordable, self.is_random = True, False
        self.adjustments = [*loaded.adjustments, *call.adjustments]
        images = images.detach().contiguous().requires_grad_()
        named, trained = named_layers(loaded, fixed), self._find_weights(images)
        # Tracing a function, or freezing, turns weights into constants. A fixed filter or two are not weights.
        constants, in_use = constant_weights(self.outline), sum(self._shared[name][0].numel() for name in trained)
        self.has_constant_weights = sum(constant.numel() for constant in constants) >= in_use / 10
        self.fixed_layers = [name for name in self._shared if name in named or name not in trained]
        self.is_frozen = self.has_constant_weights or named.issuperset(trained)
        if self.has_constant_weights:
            owned = {
                id(base): base for each in constants if loaded.owns(base := each if each._base is None else each._base)
            }
            self._shared = self._shared | {f"constant {n}": [base] for n, base in enumerate(owned.values())}
            trained = self._find_weights(images)
        # A frozen model has no flatness, but the search still needs weights to put its noise on.
        self._gather([name for name in trained if self.is_frozen or name not in named], images)
        self.meets_poles = any(map(meets_poles, self._outlines))
        self.uses_batch_statistics = any(map(uses_batch_statistics, self._outlines))
        self.has_steps = any(is_step(node) for outline in self._outlines for node in outline.nodes)
        if self.has_steps:
            self.adjustments.append(STRAIGHT_THROUGH)

    def __call__(self, images: Tensor) -> Tensor:
        """Logits under the weights that are `loaded`, or else the model's own."""
        return self.call(images)

    @contextmanager
    def loaded(self, weights: Tensor) -> Iterator[None]:
        """For one thread at a time."""
        with self._lock:
            self._live_weights.copy_(weights)
            self._rebind()
            try:
                yield
            finally:
                self._live_weights.copy_(self.weights)
                self._rebind()

    def give_up_recording(self) -> None:
        """From now on, gradients are those of plain autograd."""
        self.is_recordable = False
        self.adjustments = [each for each in self.adjustments if each != STRAIGHT_THROUGH]

    def weight_gradient(self, gradients: Sequence[Tensor]) -> Tensor:
        """The gradients for `parameters` as one vector. Those of a shared weight add up."""
        remaining = iter(gradients)
        layers = (torch.stack([next(remaining) for _ in self._shared[name]]).sum(0) for name in self.layers.names)
        return torch.cat([self.weights[:0], *(layer.flatten() for layer in layers)])

    def recorded(self, images: Tensor) -> Recording:
        """The graph for a batch like `images`. Its inputs are the images, and then `layer_tensors`."""
        recording = self._record(images, self.layers.names)
        self._rebind()
        if recording.fault:
            raise recording.fault
        return recording

    def _rebind(self) -> None:
        """A model may assign to `weight.data` as it runs, as a max-norm layer does."""
        for name, view in zip(self.layers.names, self._live_layers, strict=True):
            for parameter in self._shared[name]:
                parameter.data = view

    def _record(self, images: Tensor, names: Sequence[str]) -> Recording:
        inputs = [parameter for name in names for parameter in self._shared[name]]
        with torch.enable_grad():  # asking for gradients avoids kernels that have none
            recording = record(lambda images, *_: self(images), images, *inputs)
        remaining = iter(recording.graph.find_nodes(op="placeholder")[1:])
        for name in names:
            first, *twins = (next(remaining) for _ in self._shared[name])
            for twin in twins:
                twin.replace_all_uses_with(first)
                recording.graph.erase_node(twin)
        return recording

    def _find_weights(self, images: Tensor) -> list[str]:
        """The parameters that neither normalise, nor standardise the images, nor lie unused."""
        recordings = [self._record(images, list(self._shared)) for _ in calls_to_see(images.device)]
        self._outlines = [each.graph for each in recordings]
        self.outline, used, others = max(self._outlines, key=lambda graph: len(graph.nodes)), set(), set()
        for graph in self._outlines:
            inputs = dict(zip(graph.find_nodes(op="placeholder")[1:], self._shared, strict=True))
            untrained = {node for node, name in inputs.items() if not self._shared[name][0].requires_grad}
            # Where none asks for a gradient, the model was only made ready for inference.
            marked = untrained if len(untrained) < len(inputs) else set()
            others |= {inputs.get(node) for node in normalisation_inputs(graph) | standardising_inputs(graph, marked)}
            used |= {name for node, name in inputs.items() if node.users}
        # Other images, or other draws, may then use other parameters.
        may_branch = recordings[0].obstacle or recordings[0].fault or len(recordings) > 1
        return [name for name in self._shared if name not in others and (name in used or may_branch)]

    def _gather(self, moved: list[str], images: Tensor) -> None:
        self.layers = Layers(moved, [self._shared[name][0].shape for name in moved])
        self.weights = torch.cat([images.new_zeros(0), *(self._shared[name][0].detach().flatten() for name in moved)])
        self.parameters = [parameter for name in moved for parameter in self._shared[name]]
        self.layer_tensors = [self._shared[name][0] for name in moved]
        self._live_weights = self.weights.clone()
        self._live_layers = self.layers.split(self._live_weights)
        self._rebind()
        for name, group in self._shared.items():
            for parameter in group:
                parameter.requires_grad_(name in moved)
