"""Run a batch of jobs while every part of the service is killed or frozen at random, and compare with a calm run."""

import argparse
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import psutil

from app.operations.backup import back_up, restore
from benchmarks.cases import TEST_DATA
from benchmarks.cluster import Cluster, eventually
from examples.network import export
from flatness.client.client import Client
from flatness.schema.service import Job, JobRequest, StudyRequest
from flatness.schema.settings import Settings
from flatness.service.settings import ServerSettings

PARTS = ("server", "worker", "child", "redis", "postgres")
FAULTS = (*PARTS, *(f"frozen {part}" for part in PARTS if part != "child"), "cancel", "delete", "backup")
LEASE_SECONDS, EPSILON = 4, 0.02


@dataclass
class Report:
    jobs: list[Job]
    kills: Counter[str]  # while jobs were still unfinished
    successes_logged: Counter[str]

    def figures(self) -> list[dict[str, Any] | None]:
        return [job.result and job.result.model_dump(exclude={"cost"}) for job in self.jobs]  # type: ignore[misc]


def run(
    jobs: int, workers: int, kills_of_each: int, *, seed: int = 0, examples: int = 32, freeze: float = 2 * LEASE_SECONDS
) -> Report:
    """A part is frozen for up to `freeze` seconds."""
    luck, kills = random.Random(seed), Counter[str]()
    with Cluster(redis=True, postgres=True, lease_seconds=LEASE_SECONDS).serve(workers=0) as cluster:
        client, names = cluster.client, [f"worker-{number}" for number in range(workers)]
        for name in names:
            cluster.add_worker(name, threads=1)
        checkpoint = client.checkpoints.upload(export(100, cluster.folder)).id
        client.datasets.upload("fashion-mnist", TEST_DATA)
        requests = [
            JobRequest(checkpoint=checkpoint, dataset="fashion-mnist", examples=examples, epsilon=EPSILON, seed=n)
            for n in range(jobs)
        ]
        victims, accepted = [part for _ in range(kills_of_each) for part in luck.sample(FAULTS, len(FAULTS))], []
        # Jobs are submitted between the kills, so that some are always under way.
        for number, victim in enumerate(victims):
            accepted += [client.jobs.submit(request).id for request in requests[number :: len(victims)]]
            eventually(
                lambda: any(client.jobs.list(status="running")) or not any(client.jobs.list(status="queued")), 120
            )
            time.sleep(luck.uniform(0, 0.4))
            if victim in PARTS:
                _kill(cluster, victim, luck.choice(names), luck.uniform(0, 1))
            elif victim.startswith("frozen"):
                with cluster.parts[victim.removeprefix("frozen ").replace("worker", luck.choice(names))].frozen():
                    time.sleep(luck.uniform(0, freeze))
            else:
                _slip(cluster, victim, requests[0].changed(seed=jobs + number))
            kills[victim] += 1
        ended = [client.jobs.wait(client.jobs.submit(request).id) for request in requests]
        assert {*accepted} <= {job.id for job in ended}, "an accepted job was lost, or did not succeed"
        assert len(list(client.jobs.list())) == jobs, "a request made two jobs"
        lines = cluster.parts["server"].log.read_text().splitlines()
        return Report(ended, kills, Counter(line.split("job=")[1][:24] for line in lines if "Job succeeded" in line))


def _slip(cluster: Cluster, slip: str, request: JobRequest) -> None:
    """What people do meanwhile, to work and files of a project of their own that are also the batch's."""
    with Client(cluster.url, cluster.client.tokens.create(slip, "user", "people").token) as client:
        own = client.checkpoints.upload(export(30 if slip == "backup" else 100, cluster.folder)).id
        client.datasets.upload("fashion-mnist", TEST_DATA)
        if slip == "cancel":
            job = client.jobs.submit(request)
            study = client.studies.submit(
                StudyRequest.parse(
                    dict(Settings.of(request), dataset="fashion-mnist", checkpoints=[{"checkpoint": own}])
                )
            )
            client.jobs.cancel(job.id)
            assert client.studies.wait(study.id).status == "succeeded", "a cancel ended somebody else's work"
            return
        target = cluster.folder / f"backup-{request.seed}"
        settings = ServerSettings.load(data_dir=cluster.data_dir, database=cluster.database)
        with ThreadPoolExecutor() as pool:
            backup = pool.submit(back_up, settings, target) if slip == "backup" else None
            client.checkpoints.delete(own)
            client.datasets.delete("fashion-mnist")
        if backup and backup.result():
            restore(ServerSettings(data_dir=target.with_suffix(".restored"), database=None), target)


def _kill(cluster: Cluster, victim: str, worker: str, downtime: float) -> None:
    if victim == "child":
        with suppress(psutil.Error):
            eventually(lambda: cluster.parts[worker].descendants()[1:])[0].kill()
        return
    part = cluster.parts[worker if victim == "worker" else victim]
    part.kill(with_descendants=victim == "postgres")
    time.sleep(downtime)
    part.start()
    if victim == "server":
        cluster.await_server()
    while victim == "postgres" and not cluster.http.get("/readyz").is_success:
        time.sleep(0.2)
        if part.process.poll() is not None:  # it will not start while any process of the last one is left
            part.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"jobs": 200, "workers": 3, "kills": 3, "seed": 0}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    calm, stormy = (run(options.jobs, options.workers, kills, seed=options.seed) for kills in (0, options.kills))
    print(f"Faults: {dict(stormy.kills)}")
    print(f"Ended: {dict(Counter(job.status for job in stormy.jobs))}")
    print(f"Attempts: {dict(Counter(job.attempt for job in stormy.jobs))}")
    print(f"Most successes logged for one job: {max(stormy.successes_logged.values())}")
    print(f"Figures equal to the undisturbed run's: {stormy.figures() == calm.figures()}")


if __name__ == "__main__":
    main()
