"""Each feature through the library, the command line and HTTP, on a small and a large input."""

import io
import os
import subprocess
import sys
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from torch import nn

import flatness
from benchmarks.cases import TEST_DATA, heading, row, save_scripted, timed
from benchmarks.cluster import TOKEN, Cluster
from benchmarks.defences import Noisy
from examples.network import export, trained


def command(cluster: Cluster, *arguments: object) -> None:
    done = subprocess.run(
        [sys.executable, "-m", "flatness", *map(str, arguments)], env=cluster.environment(), capture_output=True
    )
    assert done.returncode != 2, done.stderr


def features(cluster: Cluster) -> None:
    best, last = (export(epoch, cluster.folder) for epoch in (30, 100))
    noisy = save_scripted(nn.Sequential(Noisy(0.05), trained(100)), cluster.folder / "noisy.pt")
    alone = {"measures": "robust_loss"}
    jobs: dict[str, tuple[str, Any, dict[str, Any], tuple[int, int]]] = {
        "measure": ("measure", last, {}, (32, 1000)),
        "thorough": ("measure", last, {"preset": "thorough", **alone}, (8, 128)),
        "paper": ("measure", last, {"preset": "paper"}, (8, 64)),
        "L2": ("measure", last, {"norm": "l2", "epsilon": 1}, (32, 256)),
        "L1": ("measure", last, {"norm": "l1", "epsilon": 4}, (32, 256)),
        "by element": ("measure", last, {"scaling": "element"}, (32, 256)),
        "normalised logits": ("measure", last, {"loss": "normalised_logits"}, (32, 256)),
        "randomised": ("measure", noisy, {"randomised": True}, (32, 256)),
        "points": ("measure", last, {"keep_points": True}, (32, 256)),
        "hessian": ("measure", last, {"measures": "hessian"}, (32, 256)),
        "clean flatness": ("measure", last, {"measures": "clean_flatness"}, (32, 256)),
        "layer flatness": ("measure", last, {"measures": "layer_flatness"}, (8, 64)),
        "curve and sweep": ("measure", last, {"epsilons": "0.05,0.2", "average_radii": "0.25,1", **alone}, (32, 256)),
        "check": ("check", last, {"baseline": best}, (32, 512)),
        "landscape": ("landscape", last, {"directions": 1}, (16, 128)),
        "study": ("study", [best, last], {}, (32, 256)),
        "compare": ("compare", [best, last], alone, (32, 512)),
    }
    cluster.client.measure(last, TEST_DATA, examples=2)
    flatness.measure(last, TEST_DATA, examples=2)
    heading("Feature", "Examples", "Library, s", "Command line, s", "HTTP, s")
    for seed, (name, (job, model, extra, sizes)) in enumerate(jobs.items()):  # a server reuses identical jobs
        columns = []
        for examples in sizes:
            options = {"epsilon": 0.1, "examples": examples, "seed": seed, **extra}
            models, flags = model if isinstance(model, list) else [model], flags_of(options, cluster.folder)
            seconds = (
                timed(getattr(flatness, job), model, TEST_DATA, **options)[1],
                timed(command, cluster, job, *models, f"--dataset={TEST_DATA}", *flags)[1],
                timed(getattr(cluster.client, job), model, TEST_DATA, **options)[1],
            )
            columns.append([examples, *(f"{each:.1f}" for each in seconds)])
        row([name, *(f"{small} / {large}" for small, large in zip(*columns, strict=True))])


def flags_of(options: dict[str, Any], folder: Path) -> list[str]:
    switches = {"keep_points": f"--points={folder / 'points.safetensors'}", "randomised": "--randomised"}
    return [switches.get(name, f"--{name.replace('_', '-')}={value}") for name, value in options.items()]


def steps(cluster: Cluster) -> Iterator[tuple[str, float]]:
    for file in dataset_files(cluster.folder, 10_000):
        yield (
            f"Upload and decode 10,000 images, {file.suffix}",
            timed(cluster.client.datasets.upload, file.name, file)[1],
        )
    yield (
        "`flatness jobs list`",
        min(timed(command, cluster, "jobs", "list", "--server", cluster.url)[1] for _ in range(3)),
    )
    for place, server in (("here", None), ("on a server", cluster.url)):
        tracker = flatness.Tracker(TEST_DATA, every=1, server=server, token=TOKEN, epsilon=0.1, examples=256)
        for epoch, which in ((30, "first"), (100, "next")):
            yield f"A tracker's {which} step on 256 examples, {place}", timed(tracker.step, trained(epoch), epoch)[1]
        study = tracker.finish()
    assert study
    yield "A study's plot, as PDF", timed(flatness.plot, study, cluster.folder / "study.pdf")[1]
    yield "Its LaTeX, CSV and DataFrame", timed(lambda: (study.to_latex(), study.to_csv(), study.to_pandas()))[1]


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
        for name, seconds in steps(cluster):
            row([name, f"{seconds:.2f}"])


if __name__ == "__main__":
    main()
