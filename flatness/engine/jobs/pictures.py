"""A few adversarial images, to show a reader what ε allows."""

import base64
import io

from PIL import Image
from torch import Tensor

from flatness.engine.search.points import Points
from flatness.errors import printable
from flatness.inputs.datasets.split import Sample
from flatness.schema.results import Picture

COUNT = 6
LONGEST_SIDE = 224


def pictures(reference: Points, sample: Sample) -> list[Picture]:
    """The examples whose loss the attack raised most, among those that it turned from right to wrong if any."""
    usual, worst, labels = reference.judged_clean, reference.judged(), reference.objective.labels
    turned = (worst.predictions != labels) & (usual.predictions == labels)
    order = (worst.margins - usual.margins).argsort(descending=True, stable=True)
    rows = order[(~turned[order]).int().argsort(stable=True)][:COUNT]
    clean, attacked = reference.objective.images(rows), reference.points[rows]
    predictions = zip(usual.predictions[rows].tolist(), worst.predictions[rows].tolist(), strict=True)
    names = sample.names
    return [
        Picture(
            index=sample.positions[row],
            label=sample.labels[row],
            file=printable(names.files[row]) if names.files else None,
            class_name=names.of_class(sample.labels[row]),
            clean_prediction=first,
            clean_prediction_name=names.of_class(first),
            adversarial_prediction=then,
            adversarial_prediction_name=names.of_class(then),
            clean=_png(before),
            adversarial=_png(after),
        )
        for row, (first, then), before, after in zip(rows.tolist(), predictions, clean, attacked, strict=True)
    ]


def _png(image: Tensor) -> str:
    pixels = (image * 255).round().byte().cpu()
    picture = Image.fromarray((pixels[:3].permute(1, 2, 0) if len(pixels) >= 3 else pixels[0]).numpy())
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()
