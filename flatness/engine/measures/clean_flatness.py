"""Both kinds of flatness, of the loss without an attacker."""

from dataclasses import replace

from flatness.engine.measures import average_flatness, worst_flatness
from flatness.engine.measures.subject import Measured, Subject
from flatness.schema.figures import CleanFlatness


def measure(subject: Subject) -> Measured:
    clean = replace(subject, reference=subject.reference.at_the_images(subject.reference.objective.within(0)))
    average, worst = average_flatness.measure(clean), worst_flatness.measure(clean)
    return Measured(CleanFlatness(average=average.figure, worst=worst.figure))


def passes(subject: Subject) -> float:
    return average_flatness.passes(subject) / 3 + worst_flatness.passes(subject)
