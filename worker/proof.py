"""A GPU worker proves itself before it takes a job. `flatness doctor` runs the same, as `python -m worker.proof`."""

import logging
import tempfile
from contextlib import closing
from pathlib import Path

from flatness.errors import FlatnessError, exiting_on_errors
from flatness.schema.results import Gain
from flatness.service.settings import SlotSettings
from worker.slot import Crash, Slot

STEPS: tuple[tuple[Gain, ...], ...] = ((), ("stacking",), ("cuda_graphs",), ("stacking", "cuda_graphs"))

log = logging.getLogger(__name__)


def prove(slot: Slot) -> str:
    """Leave `slot` without as few gains as it must, and say what it runs with. Its confinement stays as it is."""
    for slot.without in STEPS:
        way = f"without {' and '.join(slot.without)}" if slot.without else "with every gain"
        try:
            found = slot.run_trial()
        except (FlatnessError, Crash) as error:
            fault = error.detail if isinstance(error, FlatnessError) else str(error)
            log.warning("The trial %s failed. %s", way, fault)
            continue
        finally:
            slot.clear()  # a failed capture can spoil the process's CUDA context
        if found.fallbacks:
            log.warning("The trial %s fell back: %s", way, " ".join(found.fallbacks))
        if not found.fallbacks or slot.without == STEPS[-1]:
            return (
                f"Jobs run on {found.device}, {'unconfined' if slot.obstacle else 'confined'}, "
                f"with {', '.join(found.gains) or 'no gains'}{f', {way}' if slot.without else ''} "
                f"(torch {found.versions['torch']}, engine {found.engine})."
            )
    hint = "" if slot.obstacle else " If `flatness measure` works there, the confinement is in its way."
    raise FlatnessError("worker_failed", f"This worker cannot run jobs on {slot.device}. {fault}{hint}")


if __name__ == "__main__":
    with (
        exiting_on_errors(),
        tempfile.TemporaryDirectory() as folder,
        closing(Slot(SlotSettings.load(), Path(folder))) as examined,
    ):
        print(prove(examined))
