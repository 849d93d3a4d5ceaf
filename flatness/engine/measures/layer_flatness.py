"""Both kinds of flatness, when one layer moves alone."""

from flatness.engine.measures import average_flatness, worst_flatness
from flatness.engine.measures.subject import Measured, Subject
from flatness.presets import sweeps_of
from flatness.schema.figures import LayerFlatness


def measure(subject: Subject) -> Measured:
    reference, settings, preset = subject.reference, subject.settings, subject.preset
    average, worst = subject.ball(settings.average_radius), subject.ball(settings.worst_radius)
    layers = [
        LayerFlatness(
            layer=name,
            parameters=size,
            average=average_flatness.average_flatness(
                reference, average.only(layer), preset, sweeps_of(settings)
            ).figure,
            worst=worst_flatness.worst_flatness(reference, worst.only(layer), preset).figure,
        )
        for layer, (name, size) in enumerate(zip(average.layers.names, average.layers.sizes, strict=True))
    ]
    return Measured(layers)


def passes(subject: Subject) -> float:
    layers = subject.reference.objective.runner.layers
    return len(layers.names) * (average_flatness.passes(subject) + worst_flatness.passes(subject))
