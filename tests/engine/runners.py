"""The engine's parts put together by hand, and stand-ins for a GPU."""

from dataclasses import replace

import torch
from torch import Tag

from flatness.engine.graph.recording import Interceptor, tensors_in
from flatness.engine.model.calling import find_call
from flatness.engine.model.classifier import Classifier
from flatness.engine.model.loading import load
from flatness.engine.runner.plan import Plan
from flatness.engine.runner.runner import Runner
from flatness.engine.search.losses import loss_of
from flatness.schema.settings import Options

ON_A_CPU = frozenset({"onednn", "interpreter"})
ON_A_GPU = frozenset({"cuda_graphs", "stacking", "interpreter"})
LOSS = loss_of("cross_entropy", 2)


def classifier_of(model, images, classes):
    """On the device of `images`. How to call the model is found on the CPU, as `meta` has no values to go by."""
    loaded = load(model, images.device)
    probed = torch.rand(4, *images.shape[1:], generator=torch.Generator().manual_seed(0))
    call = find_call(loaded.module if images.is_cpu else load(model, probed.device).module, probed, classes, Options())
    return Classifier(loaded, replace(call, module=loaded.module), images[:2])


def runner_of(classifier, images, gains=ON_A_CPU):
    return Runner(classifier, LOSS, images, Plan(len(images), len(images), gains=frozenset(gains)))


class AsStrictAsCuda(Interceptor):
    """Refuses to mix devices, which `meta` often allows. While `capturing`, it refuses to wait for the host too."""

    def __init__(self, capturing=False):
        super().__init__()
        self.capturing, self.operators = capturing, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators.append(op)
        return self.run(self._checked, (op, args, kwargs or {}), {})

    def _checked(self, op, args, kwargs):
        tensors = [tensor for tensor in tensors_in(args, kwargs) if tensor.ndim or not tensor.is_cpu]
        if len({tensor.device for tensor in tensors}) > 1:
            raise RuntimeError(f"{op} mixes devices")
        is_masked = op is torch.ops.aten.index.Tensor and any(index.dtype == torch.bool for index in tensors[1:])
        has_dynamic_shape = Tag.dynamic_output_shape in op.tags and op is not torch.ops.aten.index.Tensor
        copies = op is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device
        if self.capturing and (Tag.data_dependent_output in op.tags or is_masked or has_dynamic_shape or copies):
            raise RuntimeError(f"{op} waits for the host")
        return op(*args, **kwargs)


def captured(work):
    """What a CUDA graph does: the same work on the same input tensors, into the same output tensors."""
    with AsStrictAsCuda(capturing=True):
        outputs = [output.clone() for output in work()]
    return lambda: torch._foreach_copy_(outputs, list(work())), outputs
