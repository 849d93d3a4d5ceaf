"""Write a sample of what a release stores, for test_released.py, which opens every archive in this folder.

Run it in the release's own checkout, as docs/architecture.md shows, and commit the archive.
"""

import json
import os
import sqlite3
import sys
import tarfile
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.cluster import Cluster

SUBJECT = {"dataset": "noise", "examples": 8, "epsilon": 0.01}


def write_inputs(folder):
    """Two checkpoints of a tiny model, and images that are model-labelled."""
    torch.manual_seed(0)
    model, images = nn.Sequential(nn.Flatten(), nn.Linear(16, 3)).eval().requires_grad_(False), torch.rand(16, 1, 4, 4)
    model[1].weight *= 10
    model[1].bias -= model(images).mean(0)
    np.savez(folder / "noise.npz", x=images.numpy(), y=model(images).argmax(1).numpy())
    for epoch in (1, 2):
        torch.jit.trace(model, images).save(folder / "traced.pt")
        with zipfile.ZipFile(folder / "traced.pt") as whole, zipfile.ZipFile(folder / f"epoch-{epoch}.pt", "w") as bare:
            for name in whole.namelist():
                if not name.endswith(".debug_pkl"):  # those hold the paths of source files
                    bare.writestr(name, whole.read(name))
        model[1].weight *= 1.02


def fill(cluster, folder):
    """The API's answers about what has ended, and the paths of what has not."""
    client, http = cluster.client, cluster.http

    def submit(kind, **fields):
        return http.post(f"/v1/{kind}", json=SUBJECT | fields).raise_for_status().headers["Location"]

    def everything(seed):
        return [
            submit("landscapes", checkpoint=first, points=3, directions=2, seed=seed),
            submit("checks", checkpoint=second, baseline="main", seed=seed),
            submit("studies", checkpoints=[{"checkpoint": first}, {"checkpoint": second}], seed=seed),
        ]

    client.datasets.upload("noise", folder / "noise.npz")
    first, second = (client.checkpoints.upload(folder / f"epoch-{epoch}.pt").id for epoch in (1, 2))
    http.put("/v1/baselines/main", json={"checkpoint": first, "labels": {"commit": "a"}}).raise_for_status()
    client.tokens.create("nightly", "user", "vision")
    worker = cluster.add_worker()
    stored = submit("jobs", checkpoint=first, seed=1)  # one side of the unfinished check, and half of the study
    ended = [stored, submit("jobs", checkpoint=first, normalize="imagenet"), *everything(0)]
    ended += [f"{stored}/measurement", "/v1/checkpoints", "/v1/datasets", "/v1/baselines/main/history", "/v1/tokens"]
    answers = {path: http.get(path, params={"wait": 60}).raise_for_status().json() for path in ended}
    worker.kill(with_descendants=True)
    running = submit("jobs", checkpoint=second, seed=2)
    assert http.post("/v1/workers/claim", json=http.get("/v1/workers").json()[0]).raise_for_status().json()
    return answers, [running, submit("jobs", checkpoint=second, seed=3), *everything(1)]


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(target):
    with tempfile.TemporaryDirectory() as scratch, Cluster().serve(workers=0) as cluster:
        folder = Path(scratch)
        write_inputs(folder)
        for name, content in zip(("answers", "unfinished"), fill(cluster, folder), strict=True):
            (folder / f"{name}.json").write_text(json.dumps(content))
        cluster.parts["server"].kill()
        with closing(sqlite3.connect(cluster.data_dir / "flatness.sqlite")) as database:
            database.execute("VACUUM")
        command = [sys.executable, "-m", "flatness", "baselines", "set", "main", "epoch-1.pt"]
        environment = os.environ | {"FLATNESS_BASELINE_DIR": "local-baselines"}
        assert not cluster.start("baselines", command, cwd=folder, env=environment).process.wait()
        with tarfile.open(target, "w:gz") as archive:
            for name in ("flatness.sqlite", "files"):
                archive.add(cluster.data_dir / name, f"server/{name}", filter=anonymous)
            for name in ("local-baselines", "answers.json", "unfinished.json"):
                archive.add(folder / name, name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1])
