"""What every kind of job does first and last: load and probe the model, and account for what was done."""

import gc
import math
import platform
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import torch

import flatness
from flatness.engine.devices import Device, chosen_device, exact_arithmetic
from flatness.engine.jobs.metering import Meter
from flatness.engine.measures.robust_loss import robust_loss
from flatness.engine.model.calling import find_call
from flatness.engine.model.classifier import Classifier
from flatness.engine.model.loading import Model, load, size_of
from flatness.engine.model.randomness import borrowed_generators, reseed
from flatness.engine.probes.accuracy import check_accuracy
from flatness.engine.probes.behaviour import check_behaviour, require_movable_weights
from flatness.engine.probes.labels import check_labels, labelled_for
from flatness.engine.probes.masking import GradientHealth, check_gradients
from flatness.engine.probes.saturation import usable_epsilon
from flatness.engine.runner.executors import Want
from flatness.engine.runner.plan import plan_for
from flatness.engine.runner.runner import Runner
from flatness.engine.search.balls import ball_of
from flatness.engine.search.losses import loss_of
from flatness.engine.search.luck import DRAWS
from flatness.engine.search.noise import Noise
from flatness.engine.search.objective import Objective, as_images, as_pixels
from flatness.engine.search.points import Points
from flatness.engine.search.threats import threat_of
from flatness.errors import FlatnessError, is_out_of_memory, last_line, out_of_memory
from flatness.inputs.datasets.split import Sample, Split
from flatness.machine import keep_freed_memory
from flatness.presets import LIKELY_PASSES, PRESETS
from flatness.revision import engine_revision
from flatness.schema.results import Cost, Evidence, Gain, OnProgress, Provenance
from flatness.schema.settings import AnyOptions, Preset, ResolvedOptions

Value = TypeVar("Value")

RANDOM = f"The model is random, so each example's loss and error are means over {DRAWS} fresh draws."


@dataclass
class Experiment:
    objective: Objective
    split: Split
    sample: Sample
    meter: Meter
    model_sha256: str
    started: float
    fallbacks: list[str]  # before the runner's own
    trusts_labels: bool

    def robust_loss(self, preset: Preset) -> tuple[Points, Evidence]:
        with self.meter.stage("robust loss", LIKELY_PASSES[preset].robust_loss):
            reference = robust_loss(self.objective, PRESETS[preset])
            if not self.trusts_labels:  # the probes saw few examples, and the whole sample's predictions are at hand
                check_labels(self.objective.labels, reference.clean_logits.argmax(1), self.sample.names)
            return reference, self._evidence(reference, check_gradients(reference, keeps_points=preset != "paper"))

    def settled(self, options: AnyOptions) -> AnyOptions:
        """`options` with the ε that is used. If that is yet to be found, the objective gets it too."""
        if not options.auto_epsilon:
            return options
        with self.meter.stage("finding ε", 0):
            epsilon = usable_epsilon(self.objective, self.split, self.objective.threat.epsilon)
        self.objective = self.objective.within(epsilon or self.objective.threat.epsilon)
        return options.changed(epsilon=self.objective.threat.epsilon, auto_epsilon=False)

    def lower_epsilon(self) -> float | None:
        """For a result that is saturated."""
        return usable_epsilon(self.objective, self.split, self.objective.threat.epsilon / 2)

    def provenance(self) -> Provenance:
        runner = self.objective.runner
        device = runner.weights.device
        return Provenance(
            model_sha256=self.model_sha256,
            sample_sha256=self.sample.sha256,
            versions={
                "flatness": flatness.__version__,
                "torch": torch.__version__,
                "python": platform.python_version(),
            },
            device=f"{device} ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else str(device),
            search_precision=str(runner.plan.search_type).removeprefix("torch."),
            lowered=runner.compiler.is_lowered,
            gains=sorted(runner.plan.gains),
            fallbacks=[*self.fallbacks, *sorted(runner.compiler.fallbacks)],
            engine=engine_revision(),
        )

    def cost(self) -> Cost:
        passes, examples = self.objective.runner.passes, len(self.objective)
        return Cost(
            gradient_passes_per_example=round((passes.total() - passes[Want.LOGITS]) / examples, 2),
            forward_passes_per_example=round(passes[Want.LOGITS] / examples, 2),
            seconds=round(time.monotonic() - self.started, 3),
        )

    def _evidence(self, reference: Points, health: GradientHealth) -> Evidence:
        classifier = self.objective.runner.classifier
        return Evidence(
            late_rise=reference.late_rise,
            **health._asdict(),
            logit_gap=float(-reference.clean_logits.topk(2).values.diff().mean()),
            adjustments=[*classifier.adjustments, *[RANDOM] * classifier.is_random],
            perturbed_layers=[] if classifier.is_frozen else list(classifier.layers.names),
            fixed_layers=classifier.fixed_layers,
        )


def run_experiment(
    work: Callable[[Experiment], Value],
    model: Model,
    split: Split,
    options: ResolvedOptions,
    *,
    moves_weights: bool,
    device: Device,
    on_progress: OnProgress | None,
    without: Collection[Gain] = (),
) -> Value:
    """Do `work` on a model that has passed the probes."""
    started, (device, passed_over), split = time.monotonic(), chosen_device(device), split.part(options).read()
    fallbacks = [passed_over] if passed_over else []
    keep_freed_memory()
    with (
        exact_arithmetic(device),
        borrowed_generators() if options.randomised else nullcontext(),
        _named_failures(model, options.examples * math.prod(split.contents.shape)),
    ):
        loaded = load(model, device)
        if options.randomised:
            reseed(options.seed, device)
        first = as_images(as_pixels(split.images[np.arange(min(len(split), 4))], device))
        call = find_call(loaded.module, first, split.class_count, options)
        classifier = Classifier(loaded, call, first[:2], options.fixed_layers)
        split = labelled_for(classifier, split, options)
        sample = split.sample(options)
        pixels, labels = as_pixels(sample.images, device), torch.from_numpy(sample.labels).to(device)
        # A model that scales an image by its contrast divides by zero on a blank one, and oneDNN's ReLU hides NaN.
        blankest = int(np.ptp(sample.images, axis=(1, 2, 3)).argmin())
        probed = as_images(torch.cat([pixels[:3], pixels[blankest][None]]))
        classifier.is_random = check_behaviour(classifier, probed, may_be_random=options.randomised)
        if moves_weights:
            require_movable_weights(classifier)
        # A small sample gets small batches to save padding, and a random model's are never padded.
        examples = max(len(labels), 64 * classifier.is_random)
        plan = plan_for(classifier.outline, 2, device, examples, options.precision).without(without)
        loss, threat = loss_of(options.loss, classifier.classes), threat_of(options.norm, options.epsilon)
        while True:
            try:
                runner, meter = (
                    Runner(classifier, loss, as_images(pixels[:16]), plan, options.seed),
                    Meter(len(labels), on_progress),
                )
                runner.on_pass = meter.count
                with runner.running():
                    check_accuracy(runner, split, options)
                    ball = ball_of(options.scaling, runner.weights, runner.layers, 0)
                    noise = Noise(runner.weights, runner.layers, options.seed, by_element=ball.is_by_element)
                    objective = Objective(runner, pixels, labels, threat, options.seed, noise)
                    return work(
                        Experiment(
                            objective, split, sample, meter, loaded.sha256, started, fallbacks, options.allow_chance
                        )
                    )
            except RuntimeError as error:
                if not is_out_of_memory(error) or plan.largest_batch == 1:
                    raise
            # No draw depends on the batch, so starting again with half of it measures the same thing.
            plan, runner, objective = plan.halved(), None, None  # type: ignore[assignment]
            fallbacks.append(
                f"Memory ran out, so the job began again with at most {plan.largest_batch} examples a pass."
            )
            gc.collect()
            torch.cuda.empty_cache()


@contextmanager
def _named_failures(model: Model, pixels: int) -> Iterator[None]:
    """A model that passed the probes may still raise on some batch, or under some ν."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            raise out_of_memory(size_of(model), pixels) from error
        raise FlatnessError(
            "model_failed",
            f"The model failed during the search ({last_line(error)}). It must take any batch of images in [0, 1], "
            "and have a gradient for them.",
        ) from error
