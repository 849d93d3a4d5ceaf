"""The service under load: many clients, many workers, many stored jobs. All traffic stays on this machine."""

import argparse
import os
import random
import statistics
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
from sqlalchemy import insert, select

from app.storage.database import Database
from app.storage.tables import JobRow, new_id
from benchmarks.cases import TEST_DATA, heading, row, timed
from benchmarks.cluster import TOKEN, Cluster, eventually
from examples.network import export
from flatness.schema.service import JobRequest
from worker.lease import RENEW_SECONDS


def submitted(cluster: Cluster, count: int, examples: int, first_seed: int = 0) -> list[str]:
    client = cluster.client
    subject = {"checkpoint": client.checkpoints.upload(export(100, cluster.folder)).id, "dataset": "fashion-mnist"}
    client.datasets.upload("fashion-mnist", TEST_DATA)
    seeds = range(first_seed, first_seed + count)
    return [client.jobs.submit(JobRequest.parse(subject | {"examples": examples, "seed": seed})).id for seed in seeds]


def connection(cluster: Cluster) -> httpx.Client:
    return httpx.Client(base_url=cluster.url, headers=cluster.http.headers, verify=False, timeout=60)


def gigabyte_checkpoint(folder: Path) -> Path:
    path = export(30, folder)
    with zipfile.ZipFile(path, "a") as archive, archive.open(f"{path.stem}/extra/padding", "w") as padding:
        for _ in range(1024):
            padding.write(os.urandom(2**20))
    return path


def polling(cluster: Cluster) -> None:
    """200 clients ask for a running job's status once a second each, while a gigabyte is uploaded."""
    cluster.serve(workers=0).add_worker()
    large, server = gigabyte_checkpoint(cluster.folder), psutil.Process(cluster.parts["server"].process.pid)
    job, before = submitted(cluster, 3, 2000)[0], server.memory_info().rss
    eventually(lambda: cluster.client.jobs.get(job).status == "running")

    def poll(number: int) -> list[float]:
        with connection(cluster) as http:
            time.sleep(number / 200)
            seconds = []
            for _ in range(12):
                response, taken = timed(http.get, f"/v1/jobs/{job}")
                response.raise_for_status()
                seconds.append(taken)
                time.sleep(1)
            return seconds

    with ThreadPoolExecutor(201) as pool:
        polls = [pool.submit(poll, number) for number in range(200)]
        upload, highest = pool.submit(timed, cluster.client.checkpoints.upload, large), before
        while not (upload.done() and all(future.done() for future in polls)):
            highest = max(highest, server.memory_info().rss)
            time.sleep(0.1)
    cuts = statistics.quantiles([seconds for future in polls for seconds in future.result()], n=100)
    heading("Median, ms", "99th percentile, ms", "Server's growth, MB", "Upload, s")
    row(
        [
            f"{cuts[49] * 1e3:.0f}",
            f"{cuts[98] * 1e3:.0f}",
            f"{(highest - before) / 1e6:.0f}",
            f"{upload.result()[1]:.1f}",
        ]
    )


def scaling(cluster: Cluster) -> None:
    """A batch on one one-core worker, and then on two."""
    cluster.serve(workers=0)
    seconds = []
    for count in (1, 2):
        cluster.add_worker(f"worker-{count}", threads=1)
        eventually(lambda count=count: len(cluster.client.workers()) == count)  # type: ignore[misc]
        seconds.append(
            timed(lambda jobs: [*map(cluster.client.jobs.wait, jobs)], submitted(cluster, 12, 256, 100 * count))[1]
        )
    heading("One worker, s", "Two workers, s", "Speed ×")
    row([f"{seconds[0]:.1f}", f"{seconds[1]:.1f}", f"{seconds[0] / seconds[1]:.2f}"])


def crowd(cluster: Cluster) -> None:
    """200 simulated workers claim, renew and report as real ones do, and take 10 s over each job."""
    cluster.serve(workers=0).add_worker()
    measurement = cluster.client.jobs.measurement(cluster.client.jobs.wait(submitted(cluster, 1, 1000)[0]).id)
    report = measurement.model_dump(mode="json")
    cluster.parts["worker"].kill()
    submitted(cluster, 800, 1000, first_seed=1)

    def work(number: int) -> float:
        time.sleep(random.Random(number).uniform(0, 10))
        started, info = time.monotonic(), {"name": f"simulated-{number}", "device": "cpu", "confined": True}
        info["engine"] = measurement.provenance.engine
        with connection(cluster) as http:
            for _ in range(4):
                claim = http.post("/v1/workers/claim", json=info).raise_for_status().json()
                path, attempt, done = (
                    f"/v1/workers/jobs/{claim['job']}",
                    {"attempt": claim["attempt"]},
                    time.monotonic() + 10,
                )
                with ThreadPoolExecutor(1) as renewer:
                    renewer.submit(renew, http, path, attempt, done)
                    time.sleep(10)
                    outcome = attempt | {"measurement": report | {"settings": claim["task"]["settings"]}}
                    http.post(f"{path}/outcome", json=outcome).raise_for_status()
                http.post("/v1/workers/heartbeat", json=info)
        return 40 / (time.monotonic() - started)

    def renew(http: httpx.Client, path: str, attempt: dict[str, int], done: float) -> None:
        while time.monotonic() + RENEW_SECONDS < done:
            time.sleep(RENEW_SECONDS)
            http.post(f"{path}/lease", json=attempt | {"progress": {"stage": "working", "fraction": 0.5}})

    with ThreadPoolExecutor(200) as pool:
        busy = statistics.mean(pool.map(work, range(200)))
    heading("Jobs succeeded", "Share of the time that workers were busy")
    row([len(list(cluster.client.jobs.list(status="succeeded"))) - 1, f"{busy:.1%}"])


def pages(cluster: Cluster) -> None:
    """Every page and listing, with 10,000 stored jobs."""
    client, models = cluster.serve().client, [export(epoch, cluster.folder) for epoch in (30, 100)]
    job = client.jobs.wait(submitted(cluster, 1, 1000)[0]).id
    client.baselines.set("main", models[0])
    client.check(models[1], "fashion-mnist", baseline="main", examples=256)
    client.study(models, "fashion-mnist", examples=256)
    with Database(cluster.database or f"sqlite:///{cluster.data_dir}/flatness.sqlite").write() as session:
        stored = dict(session.execute(select(JobRow.__table__).filter_by(id=job)).mappings().one())
        session.execute(insert(JobRow), [stored | {"id": new_id(), "fingerprint": None} for _ in range(10_000)])
    cluster.http.post("/sign-in", data={"token": TOKEN})
    check, study = next(client.checks.list()).id, next(client.studies.list()).id
    both = ["jobs", "jobs?status=failed", f"jobs/{job}", "checks", f"checks/{check}", "baselines", "baselines/main"]
    both += ["studies", f"studies/{study}", "datasets"]
    paths = [f"{prefix}/{path}" for prefix in ("", "/v1") for path in both] + [
        "/jobs/new",
        "/v1/jobs?limit=200",
        "/metrics",
    ]
    slowest = {
        path: max(timed(lambda p: cluster.http.get(p).raise_for_status(), path)[1] for _ in range(5)) for path in paths
    }
    heading("The three slowest", "Slowest of five calls, ms")
    for path in sorted(slowest, key=slowest.__getitem__)[:-4:-1]:
        row([path, f"{slowest[path] * 1e3:.0f}"])


def main() -> None:
    parts = {part.__name__: part for part in (polling, scaling, crowd, pages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--postgres", action="store_true", help="with PostgreSQL and Redis, not the embedded parts")
    options = parser.parse_args()
    with Cluster(postgres=options.postgres, redis=options.postgres) as cluster:
        parts[options.part](cluster)


if __name__ == "__main__":
    main()
