"""What makes two results alike: enough for one to stand in for the other, or for a check to pair them."""

import hashlib
import json
from collections.abc import Sequence

from flatness.revision import engine_revision
from flatness.schema.leases import DeviceKind, kind_of
from flatness.schema.results import Landscape, Result
from flatness.schema.settings import ResolvedOptions, ResolvedSettings


def fingerprint(model_sha256: str, data_sha256: str, settings: ResolvedOptions, device_kind: DeviceKind | None) -> str:
    """Of the result that this engine gives. `settings` hold the precision; `device_kind` is None until it is known."""
    parts = (model_sha256, data_sha256, settings.model_dump(), engine_revision(), device_kind)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()


def differences(results: Sequence[Result | Landscape]) -> list[str]:
    """What, besides the model, the results do not all share."""
    first, *others = map(_conditions, results)
    return [name for name in first if any(first[name] != other[name] for other in others)]


def retake_settings(settings: ResolvedSettings, results: Sequence[Result]) -> ResolvedSettings | None:
    """If measuring all again would make them comparable: a check's `settings` from here on."""
    differing = differences(results)
    if "the engine's revision" in differing or "the kind of device" in differing:
        return settings
    # The engine chooses bfloat16 by model and processor, but every one of them can run float32.
    if "the search's precision" in differing and settings.precision != "float32":
        return settings.changed(precision="float32")
    return None


def _conditions(result: Result | Landscape) -> dict[str, object]:
    return dict(result.settings) | {
        "allow_chance": None,  # these decide whether there is a result, and not what that is
        "randomised": None,
        "the sample": result.provenance.sample_sha256,
        "the engine's revision": result.provenance.engine,
        "the kind of device": kind_of(result.provenance.device),
        "the search's precision": result.provenance.search_precision,
    }
