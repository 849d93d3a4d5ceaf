"""What a check without a server keeps: named baselines beside the project, and measurements in the cache."""

import contextlib
import os
import shutil
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from flatness.decisions.gate.runs import distinct, run_of
from flatness.errors import FlatnessError, nearest
from flatness.inputs.archives import file_sha256
from flatness.inputs.checkpoints import checkpoint_format
from flatness.locations import cache_folder, replacing
from flatness.schema.checks import Run
from flatness.schema.models import is_on_a_hub
from flatness.schema.results import Measurement
from flatness.schema.service import Baseline, BaselineMove

SUFFIXES = (".pt", ".pt2", ".pth", ".ckpt", ".safetensors", ".onnx", ".tar")


def unknown_baseline(name: str, known: list[str], *, on_server: bool = False) -> FlatnessError:
    hint = f"{nearest(name, known)} " if known else ""
    command = f"`flatness baselines set {name[:63]} MODEL" + (
        " --server URL` (PUT /v1/baselines/NAME)" if on_server else "`"
    )
    return FlatnessError("unknown_baseline", f"There is no baseline {name[:63]!r}. {hint}Set it with {command}.", 404)


class LocalBaselines:
    """A folder with a copy of each checkpoint, and a JSON file for each move."""

    def __init__(self) -> None:
        self._folder = Path(os.environ.get("FLATNESS_BASELINE_DIR") or ".flatness")

    def set(self, name: str, files: Sequence[tuple[Path, str]], **kept: object) -> Baseline:
        """`files` are the runs, each with its name. `kept` is `labels`, `epsilon` and `norm`."""
        move, runs = BaselineMove.parse({"name": name, **kept}), []
        for file, own_name in files:
            checkpoint_format(file)
            runs.append(run_of(file_sha256(file), own_name))
        for (file, _), run in zip(files, runs, strict=True):
            with replacing(self.file_of(run)) as draft:
                shutil.copyfile(file, draft)
        runs, before = distinct(runs), next((each for each in self.list() if each.name == name), None)
        first = {"checkpoint": runs[0].checkpoint, "checkpoint_name": runs[0].name}
        baseline = Baseline(name=name, created=datetime.now(UTC), runs=runs, **first | move.after(before))
        return self.add(baseline)

    def add(self, move: Baseline) -> Baseline:
        """Its file's name sorts after all others, even if the clock has stepped back."""
        earlier = (int(file.stem) + 1 for file in self._folder.glob("baselines/*.json") if file.stem.isdecimal())
        number = max([int(f"{move.created:%Y%m%d%H%M%S%f}"), *earlier])
        with replacing(self._folder / "baselines" / f"{number}.json") as draft:
            draft.write_text(move.model_dump_json(), "utf-8")
        return move

    def get(self, name: str) -> Baseline:
        return self.history(name)[0]

    def list(self) -> Sequence[Baseline]:
        return [*{move.name: move for move in reversed(self._moves())}.values()]

    def history(self, name: str) -> Sequence[Baseline]:
        if moves := [move for move in self._moves() if move.name == name]:
            return moves
        raise unknown_baseline(name, [move.name for move in self.list()])

    def file_of(self, run: Run) -> Path:
        return self._folder / "checkpoints" / run.checkpoint

    def _moves(self) -> Sequence[Baseline]:
        files = sorted(self._folder.glob("baselines/*.json"), reverse=True)
        return [Baseline.model_validate_json(file.read_bytes()) for file in files]


def is_baseline_name(baseline: object) -> bool:
    if not isinstance(baseline, str) or is_on_a_hub(baseline):
        return False
    path = Path(baseline)
    return not (len(path.parts) > 1 or path.suffix in SUFFIXES or path.is_file())


def remembered(measure: Callable[[], Measurement], fingerprint: str) -> Measurement:
    """`measure()`, unless the cache has a result with its fingerprint."""
    path = cache_folder() / "measurements" / f"{fingerprint}.json"
    if path.exists():
        return Measurement.model_validate_json(path.read_bytes())
    measurement = measure()
    with contextlib.suppress(OSError), replacing(path) as draft:  # a read-only home must not fail a check
        draft.write_text(measurement.model_dump_json(), "utf-8")
    return measurement
