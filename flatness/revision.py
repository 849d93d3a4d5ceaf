"""The engine's revision: a hash of the code that a figure depends on, so nobody has to remember to raise it.

That includes the forms in which a job and its examples reach a worker.
"""

import hashlib
from functools import cache
from pathlib import Path

SOURCES = (
    "engine/**/*.py",
    *(f"inputs/datasets/{name}.py" for name in ("labelling", "split", "stored")),
    "presets.py",
    *(f"schema/{name}.py" for name in ("choices", "figures", "leases", "results", "settings")),
    "statistics.py",
)


@cache
def engine_revision() -> str:
    package, digest = Path(__file__).parent, hashlib.sha256()
    for name in sorted(path.relative_to(package).as_posix() for each in SOURCES for path in package.glob(each)):
        digest.update(f"{name}\0{(package / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:16]
