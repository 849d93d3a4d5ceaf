"""Install flatness for gate.py into the Python that runs this: with torch only where the runner needs it."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[2]
LOCK = SOURCE / "requirements.lock"


def pip(*arguments: str | Path) -> None:
    if subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", "--constraint", LOCK, *arguments]):
        sys.exit(2)


def extras_to_build(models: list[str], options: str) -> set[str] | None:
    """None if no model has to be built."""
    from flatness.errors import FlatnessError
    from flatness.inputs.checkpoints import file_kind

    kinds = set()
    for model in models:
        try:
            kinds.add(model.partition(":")[0] if model.startswith(("timm:", "hf:")) else file_kind(Path(model)))
        except (FlatnessError, OSError):  # a baseline's name, an option, or a file that the check will explain
            continue
    kinds -= {"torchscript", "export"}
    architecture = re.search(r"--architecture[= ]+(\S+)", options)
    if kinds and (architecture[1] if architecture else os.environ.get("FLATNESS_ARCHITECTURE", "")).startswith("timm:"):
        kinds.add("timm")
    return kinds & {"timm", "hf", "onnx"} if kinds else None


def main() -> None:
    pip("--requirement", SOURCE / "examples/ci/client.txt")
    pip("--no-deps", SOURCE)
    importlib.invalidate_caches()
    options = " ".join(os.environ.get("GATE_OPTIONS", "").split())
    models = [os.environ["GATE_MODEL"], *os.environ.get("FLATNESS_BASELINE", "").splitlines()]
    extras = extras_to_build([*models, *re.findall(r"--baseline[= ](\S+)", options)], options)
    if extras is not None or not os.environ.get("FLATNESS_SERVER"):
        print("Installing torch, to", "measure here." if extras is None else "build the model.", flush=True)
        if index := os.environ.get("GATE_TORCH_INDEX"):
            # Without their dependencies, so that nothing else comes from this index.
            pip("--no-deps", "--index-url", index, "torch", *["torchvision"] * ("timm" in (extras or ())))
        pip(f"{SOURCE}[{','.join(sorted(extras))}]" if extras else SOURCE)
    if requirements := os.environ.get("GATE_REQUIREMENTS"):
        pip("--requirement", requirements)


if __name__ == "__main__":
    main()
