"""Each feature through the library, the command line and HTTP, on a small and a large input."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

import flatness
from benchmarks.cases import TEST_DATA, heading, row, timed
from benchmarks.cluster import Cluster
from examples.network import export


def command(cluster: Cluster, *arguments: object) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "flatness", *map(str, arguments)], env=cluster.environment(), capture_output=True
    )
    assert done.returncode != 2, done.stderr


def features(cluster: Cluster) -> None:
    best, last = (export(epoch, cluster.folder) for epoch in (30, 100))
    jobs: dict[str, tuple[str, Any, dict[str, Any], tuple[int, int]]] = {
        "measure": ("measure", last, {}, (32, 1000)),
        "thorough": ("measure", last, {"preset": "thorough", "measures": "robust_loss"}, (8, 128)),
        "hessian": ("measure", last, {"measures": "hessian"}, (32, 256)),
        "check": ("check", last, {"baseline": best}, (32, 512)),
        "landscape": ("landscape", last, {"directions": 1}, (16, 128)),
        "study": ("study", [best, last], {}, (32, 512)),
    }
    cluster.client.measure(last, TEST_DATA, examples=2)
    flatness.measure(last, TEST_DATA, examples=2)
    heading("Feature", "Examples", "Library, s", "Command line, s", "HTTP, s")
    for seed, (name, (job, model, extra, sizes)) in enumerate(jobs.items(), 3):  # a server reuses identical jobs
        for examples in sizes:
            options = {"epsilon": 0.1, "examples": examples, **extra}
            flags = [f"--{option}={value}" for option, value in options.items()]
            models = model if isinstance(model, list) else [model]
            seconds = (
                timed(getattr(flatness, job), model, TEST_DATA, seed=1, **options)[1],
                timed(command, cluster, job, *models, f"--dataset={TEST_DATA}", "--seed=2", *flags)[1],
                timed(getattr(cluster.client, job), model, TEST_DATA, seed=seed, **options)[1],
            )
            row([name, examples, *(f"{each:.1f}" for each in seconds)])


def dataset_files(folder: Path, count: int) -> list[Path]:
    generator, files = np.random.default_rng(0), []
    for pixels in generator.integers(0, 256, (count, 32, 32, 3), np.uint8):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        files.append(file.getvalue())
    labels = generator.integers(0, 10, count)
    pq.write_table(pa.table({"img": [{"bytes": each} for each in files], "label": labels}), folder / "images.parquet")
    with zipfile.ZipFile(folder / "images.zip", "w") as archive:
        for number, (content, label) in enumerate(zip(files, labels, strict=True)):
            archive.writestr(f"{label}/{number}.png", content)
    return [folder / "images.parquet", folder / "images.zip"]


def main() -> None:
    with Cluster().serve() as cluster:
        os.environ["FLATNESS_CACHE_DIR"] = str(cluster.folder / "library")
        features(cluster)
        print()
        heading("Step", "Seconds")
        for file in dataset_files(cluster.folder, 10_000):
            row(
                [
                    f"Upload and decode 10,000 images, {file.suffix}",
                    f"{timed(cluster.client.datasets.upload, file.name, file)[1]:.1f}",
                ]
            )
        listing = min(timed(command, cluster, "jobs", "list", "--server", cluster.url)[1] for _ in range(3))
        row(["`flatness jobs list`, from start to exit", f"{listing:.2f}"])


if __name__ == "__main__":
    main()
