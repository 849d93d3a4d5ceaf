"""The service under load: many clients, many workers, many stored jobs. All traffic stays on this machine."""

import argparse
import os
import random
import shutil
import statistics
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import psutil
from sqlalchemy import insert, select

import flatness
from app.storage.database import Database
from app.storage.tables import JobRow
from benchmarks.cases import TEST_DATA, heading, row, timed
from benchmarks.cluster import TOKEN, Cluster, eventually
from examples.network import export
from flatness.client.client import Client
from flatness.schema.service import CheckRequest, JobRequest, StudyEntry, StudyRequest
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


def large_study(cluster: Cluster, client: Client, report: dict[str, Any], measured: int) -> tuple[str, float]:
    """Of 1000 checkpoints in ten runs, of which so many are `measured`, and the longest that a submission took."""
    small, entries = export(30, cluster.folder), []
    for number in range(1000):
        with zipfile.ZipFile(shutil.copy(small, cluster.folder / "copy.pt"), "a") as archive:
            archive.comment = b"%d" % number
        name = f"method-{'ab'[number % 2]}/seed{number % 10}/epoch-{number // 10}"
        entries.append(StudyEntry(checkpoint=client.checkpoints.upload(cluster.folder / "copy.pt").id, name=name))
    for split in ("test", "train"):
        client.datasets.upload("fashion-mnist", TEST_DATA, split=split)
    data = {"dataset": "fashion-mnist", "train_dataset": "fashion-mnist", "examples": 256}
    study, seconds = timed(
        client.studies.submit, StudyRequest.parse(data | {"checkpoints": entries[:300], "open": True})
    )
    for entry in entries[300:]:
        client.studies.enter(study.id, entry)
    client.studies.close(study.id)
    info = {"name": "simulated", "device": "cpu", "confined": True, "engine": report["provenance"]["engine"]}
    for _ in range(2 * measured):
        claim = cluster.http.post("/v1/workers/claim", json=info).json()
        loss = report["robust_loss"] | {"value": random.uniform(1.2, 1.3)}
        found = report | {"settings": claim["task"]["settings"], "robust_loss": loss}
        cluster.http.post(f"/v1/workers/jobs/{claim['job']}/outcome", json={"attempt": 1, "measurement": found})
    return study.id, seconds


def a_report(cluster: Cluster) -> dict[str, Any]:
    found = flatness.measure(export(100, cluster.folder), TEST_DATA, examples=256, epsilon=0.1, device="cpu")
    return found.model_dump(mode="json")


def flood(cluster: Cluster) -> None:
    """One project runs a study of 1000 checkpoints, and asks for 45 plots and 60 uploads at once. Another checks."""
    cluster.serve(workers=0)
    token, models = (
        cluster.client.tokens.create("noisy", "user", "noisy").token,
        [export(e, cluster.folder) for e in (30, 100)],
    )
    study, submitting = large_study(cluster, noisy := Client(cluster.url, token), a_report(cluster), 500)
    cluster.client.datasets.upload("fashion-mnist", TEST_DATA)
    candidate, baseline = (cluster.client.checkpoints.upload(model).id for model in models)
    cluster.add_worker(threads=1)
    eventually(lambda: any(noisy.jobs.list(status="running")))
    plot = partial(Client(cluster.url, token).connection.request, "GET", f"/v1/studies/{study}/plot.png")
    request = CheckRequest.parse(
        {"checkpoint": candidate, "baseline": baseline, "dataset": "fashion-mnist", "examples": 256}
    )
    with ThreadPoolExecutor(110) as pool, connection(cluster) as http:
        started = time.monotonic()
        work: list[Future[Any]] = [pool.submit(plot) for _ in range(45)]
        work += [pool.submit(noisy.datasets.upload, f"copy-{number}", TEST_DATA) for number in range(60)]
        check, seconds = cluster.client.checks.submit(request), []
        while not all(each.done() for each in work):
            for path in (f"/v1/checks/{check.id}", f"/v1/jobs/{check.candidate_job}", "/readyz"):
                seconds.append(timed(lambda path: http.get(path).raise_for_status(), path)[1])
            noisy.studies.get(study, result=False)
            time.sleep(0.1)
        lasted = time.monotonic() - started
        [each.result() for each in work]
    first = cluster.client.jobs.wait(check.candidate_job).started or check.created
    jobs = [job for status in ("running", "succeeded") for job in islice(noisy.jobs.list(status=status), 100)]
    cuts = statistics.quantiles(seconds, n=100)
    heading(
        "Flood, s",
        "Median, ms",
        "99th percentile, ms",
        "Jobs started before the check",
        "Most attempts",
        "300 submitted, s",
    )
    before = sum(bool(job.started and check.created < job.started < first) for job in jobs)
    row(
        [
            f"{lasted:.0f}",
            f"{cuts[49] * 1e3:.0f}",
            f"{cuts[98] * 1e3:.0f}",
            before,
            max(job.attempt for job in jobs),
            f"{submitting:.2f}",
        ]
    )


def pages(cluster: Cluster) -> None:
    """Every page and listing, with 10,000 stored jobs and a study of 1000 checkpoints."""
    client, models = cluster.serve(workers=0).client, [export(epoch, cluster.folder) for epoch in (30, 100)]
    study, _ = large_study(cluster, client, a_report(cluster), 990)
    cluster.add_worker()
    job = client.jobs.wait(submitted(cluster, 1, 1000)[0]).id
    client.baselines.set("main", models[0])
    client.check(models[1], "fashion-mnist", baseline="main", examples=256)
    client.studies.cancel(study)
    cluster.parts["worker"].kill(with_descendants=True)
    with Database(cluster.database or f"sqlite:///{cluster.data_dir}/flatness.sqlite").write() as session:
        stored = dict(session.execute(select(JobRow.__table__).filter_by(id=job)).mappings().one())
        session.execute(
            insert(JobRow),
            [stored | {"id": f"{job[:14]}{number:010x}", "fingerprint": None} for number in range(10_000)],
        )
    cluster.http.post("/sign-in", data={"token": TOKEN})
    check, checkpoint = next(client.checks.list()).id, client.jobs.get(job).checkpoint
    both = ["jobs", "jobs?status=failed", f"jobs/{job}", "checks", f"checks/{check}", "baselines", "baselines/main"]
    both += ["studies", "datasets", "checkpoints", f"checkpoints/{checkpoint}", "jobs?q=none", "studies?q=epoch-99"]
    paths = [f"{prefix}/{path}" for prefix in ("", "/v1") for path in both] + [
        *("/jobs/new", "/checks/new", "/studies/new", "/baseline"),
        *(f"/studies/{study}", f"/studies/{study}?start=900", f"/v1/studies/{study}?result=false"),
        "/v1/jobs?limit=200",
        "/metrics",
    ]
    slowest: dict[str, float] = {}
    for _ in range(2):  # before the study's summary is made, and after
        for path in paths * 3:
            seconds = timed(lambda path: cluster.http.get(path).raise_for_status(), path)[1]
            slowest[path] = max(seconds, slowest.get(path, 0))
        eventually(lambda: "Rows 1 to" in cluster.http.get(f"/studies/{study}").text)
    heading("The five slowest", "Slowest of six calls, ms")
    for path in sorted(slowest, key=slowest.__getitem__)[:-6:-1]:
        row([path, f"{slowest[path] * 1e3:.0f}"])


def main() -> None:
    parts = {part.__name__: part for part in (polling, scaling, crowd, flood, pages)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--postgres", action="store_true", help="with PostgreSQL and Redis, not the embedded parts")
    options = parser.parse_args()
    with Cluster(postgres=options.postgres, redis=options.postgres) as cluster:
        parts[options.part](cluster)


if __name__ == "__main__":
    main()
